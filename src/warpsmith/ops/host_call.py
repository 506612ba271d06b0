"""Work that the host must do in the middle of a forward pass, even one that a CUDA graph replays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

HostCall = Callable[[], object]

_recorder: ContextVar[Callable[[HostCall], None] | None] = ContextVar("recorder", default=None)


def on_host(call: HostCall) -> None:
    """Makes the call now, or during a capture has it made at this point of every replay.

    It may wait for the GPU. As with a kernel, the tensors that it reads and writes must be the same each time.
    """
    if record := _recorder.get():
        record(call)
    else:
        call()


@contextmanager
def recording(record: Callable[[HostCall], None]) -> Iterator[None]:
    """Inside, `on_host` hands its calls to `record`."""
    token = _recorder.set(record)
    try:
        yield
    finally:
        _recorder.reset(token)
