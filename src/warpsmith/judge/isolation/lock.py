"""A lock that gives one judge of a machine a GPU to itself while it is timing."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Not TMPDIR or the cache, which differ between users. No sandbox sees this folder, so no solution can take a lock.
FOLDER = Path("/tmp")


@contextmanager
def device_lock(name: str, exclusive: bool) -> Iterator[None]:
    """Lock the device called `name`: exclusively for a timing, or shared with other untimed work.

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
