"""One timing at a time on each GPU, among all the judges of a machine."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Not TMPDIR or the cache, which differ between users. No sandbox sees this folder, so no solution can take a lock.
FOLDER = Path("/tmp")


@contextmanager
def device_lock(name: str, exclusive: bool) -> Iterator[None]:
    """Wait for the device that the machine knows by `name`: `exclusive` for a timing, or beside other untimed work.

    The kernel frees the lock of a judge that dies.
    """
    path = FOLDER / f"warpsmith-{name}.lock"
    with suppress(FileExistsError):  # in a sticky folder, O_CREAT alone fails on another user's file
        path.touch(exist_ok=False)
        path.chmod(0o444)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
