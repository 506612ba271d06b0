"""Evaluators on this machine, as one child process for each device.

A separate process keeps the workers' threads from disturbing a timing, and a GPU fault from ending the job.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from warpsmith.errors import DeviceError, WarpsmithError
from warpsmith.judge.isolation import SandboxPolicy
from warpsmith.optimizer.evaluator import EvalRequest, Evaluator, EvaluatorLost, EvaluatorPool
from warpsmith.optimizer.task import Outcome

_MAIN = "import sys; from warpsmith.optimizer.local import serve; serve(int(sys.argv[1]), *sys.argv[2:])"


class LocalPool(EvaluatorPool):
    def __init__(self, device: str, report: Callable[[str, str], None], sandbox: SandboxPolicy = "required") -> None:
        super().__init__(report)
        self._sandbox = sandbox
        self._devices = (
            [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]
        )

    def devices(self) -> list[Hashable]:
        return list(self._devices)

    def start(self, device_id: Hashable) -> "_Child":
        return _Child(str(device_id), self._sandbox)


class _Child:
    """The handle on one child process. Each request has a new socket, which is sent over the control socket."""

    def __init__(self, device: str, sandbox: SandboxPolicy) -> None:
        self._device = device
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), device, sandbox],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(_module_folders())},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the job
            )
        self._open = False

    def ready(self) -> bool:
        if not self._open:
            with suppress(BlockingIOError):
                if (word := self._control.recv(1 << 16, socket.MSG_DONTWAIT)) != b"ready":
                    raise DeviceError(word.decode() or f"the judge of {self._device} died as it started")
                self._open = True
        elif self._process.poll() is not None:
            raise EvaluatorLost(f"the judge of {self._device} died, and is replaced")
        return self._open

    def evaluate(self, request: EvalRequest) -> Outcome:
        ours, theirs = socket.socketpair()
        try:
            with Connection(ours.detach()) as connection:
                with theirs:
                    socket.send_fds(self._control, [b"request"], [theirs.fileno()])
                connection.send(request)
                reply: Outcome | str = connection.recv()
        except (OSError, EOFError):
            raise EvaluatorLost from None
        if isinstance(reply, str):
            raise WarpsmithError(reply)
        return reply

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


def _module_folders() -> list[str]:
    """Where this copy of Warpsmith is, if it was found by a path that a child would not search."""
    package = os.path.abspath(f"{__file__}/../../..")  # noqa: PTH100 (Path.absolute keeps the dots)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [folder for folder in (*inherited, "" if package.endswith("-packages") else package) if folder]


def serve(descriptor: int, device: str, sandbox: SandboxPolicy) -> None:
    """The entry point of the child process. It ends when the job does, however the job dies."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    with suppress(OSError):
        try:
            evaluator = Evaluator(device, sandbox)
        except WarpsmithError as error:
            control.send(str(error).encode())
            return
        control.send(b"ready")
        while received := socket.recv_fds(control, 16, 1)[1]:
            threading.Thread(target=_answer, args=(evaluator, Connection(received[0])), daemon=True).start()
    os._exit(0)


def _answer(evaluator: Evaluator, connection: "Connection[Outcome | str, EvalRequest]") -> None:
    with connection, suppress(BrokenPipeError, EOFError):
        request = connection.recv()
        try:
            connection.send(evaluator.evaluate(request))
        except WarpsmithError as error:
            connection.send(str(error))
        except Exception:  # such as a GPU fault, which spoils a process for good
            sys.excepthook(*sys.exc_info())
            os._exit(1)
