"""The system calls that Python does not wrap."""

import ctypes
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 36, 38
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NS_GET_USERNS = 0xB701
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1


def hide_memory() -> None:
    """Keep this user's other processes from reading or writing this one's memory and environment."""
    libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def open_own_memory() -> int:
    """A descriptor through which another process can read this one's memory, which stays hidden from all others."""
    libc("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # or the file belongs to root
    try:
        return os.open("/proc/self/mem", os.O_RDONLY)
    finally:
        hide_memory()


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Inside, malloc reuses large blocks. To unmap each and fault it in again takes longer than most references do."""
    libc("mallopt", _M_MMAP_MAX, 0)
    libc("mallopt", _M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # glibc's own values, once it has seen large blocks. Any call of `mallopt` stops it from adapting them.
        for option, value in ((_M_MMAP_MAX, 1 << 16), (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
            libc("mallopt", option, value)


def adopt_orphans() -> None:
    """Become a subreaper, so that a descendant whose parent dies stays in this process tree."""
    libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def drop_privileges(*, keep_file_access: bool) -> None:
    """Give up root's capabilities for good. With them, `hide_memory` would hide nothing."""
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION, 0), ctypes.create_string_buffer(24)
    libc("capget", header, sets)
    kept = struct.unpack_from("I", sets)[0] & _CAP_DAC_OVERRIDE if keep_file_access else 0
    libc("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def join_namespaces(pid: int) -> None:
    """See the files and the network as `pid` does. Only children forked from here on share its process ids."""
    spaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("mnt", "net", "ipc", "uts", "pid")]
    owner = fcntl.ioctl(spaces[0], _NS_GET_USERNS)  # not `pid`'s own user namespace, which may be nested in it
    if os.fstat(owner).st_ino != os.stat("/proc/self/ns/user").st_ino:  # noqa: PTH116
        libc("setns", owner, 0)
    for space in spaces:
        libc("setns", space, 0)


def cpu_seconds(pid: int) -> float:
    """The processor time of all of a process's threads, to the nanosecond; zero if it has gone."""
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid encodes it
    return 0.0


def queued_seconds(pid: int) -> float:
    """How long a process's first thread has waited for a core, in all; zero where Linux does not count that."""
    with suppress(OSError):
        return int(_read(f"/proc/{pid}/schedstat").split()[1]) / 1e9
    return 0.0


def last_pid() -> int:
    """The id of the machine's newest process or thread."""
    return int(_read("/proc/loadavg").split()[-1])


def running_threads(pid: int) -> int:
    """How many of a process's threads have a core, or are waiting for one."""
    count = 0
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 (it runs after every timed call)
            with suppress(OSError):
                count += _read(f"/proc/{pid}/task/{task}/stat").rpartition(b") ")[2].startswith(b"R")
    return count


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read(512)


def syscall(number: int, *arguments: int | bytes | None) -> int:
    widened = (ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments))
    return libc("syscall", *widened)


def libc(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
