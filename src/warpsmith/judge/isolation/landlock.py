"""A sandbox that needs no program and no privilege, so it also works in most containers.

Landlock guards the contents of files and other processes' memory. A seccomp filter shuts what Landlock leaves open.
"""

import errno
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from warpsmith.judge.isolation import linux, seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, on every architecture
_GET_VERSION, _PATH_BENEATH, _SCOPE_SIGNAL = 1, 1, 2
_TRUNCATE_ABI, _SCOPE_ABI = 3, 6  # Linux 6.2 and 6.12

# Access rights, from <linux/landlock.h>.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_ALL = (1 << 15) - 1
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_DEVICES = ("null", "zero", "full", "random", "urandom")


def confine(readable: Iterable[Path], writable: Iterable[Path], devices: Iterable[Path]) -> None:
    """Confine this thread and all that it starts, for good. It must have dropped its privileges."""
    abi = _abi()
    scoped = abi >= _SCOPE_ABI
    attributes = struct.pack("3Q", _ALL, 0, _SCOPE_SIGNAL if scoped else 0)
    ruleset = linux.syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for path in (*readable, *_system_information()):
        _allow(ruleset, path, _READ)
    for path in writable:
        _allow(ruleset, path, _ALL)
    for path in (*devices, *(Path("/dev", name) for name in _DEVICES)):
        _allow(ruleset, path, _READ | _WRITE_FILE)
    # CUDA does not start unless it can name its threads, which it does by writing under /proc/self/task.
    for path, access in ((Path("/proc/self"), _READ), (Path("/proc/self/task"), _WRITE_FILE | _TRUNCATE)):
        os.open(path, os.O_PATH)  # left open: a rule holds for one inode, and /proc remakes those that are not in use
        _allow(ruleset, path, access)
    linux.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    calls = seccomp.FILES | seccomp.NETWORK | seccomp.PROCESSES | seccomp.SCHEDULING
    seccomp.install(calls | ({} if scoped else seccomp.signals()))
    # Inductor's pool of compilers needs /dev/shm, which holds other programs' data.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def _abi() -> int:
    try:
        abi = linux.syscall(_CREATE_RULESET, None, 0, _GET_VERSION)
    except OSError as error:
        raise OSError(f"the kernel does not offer it: {errno.errorcode[error.errno or 0]}") from None
    if abi < _TRUNCATE_ABI:
        raise OSError("it needs Linux 6.2 or newer")
    return abi


def _system_information() -> Iterator[Path]:
    """All of /proc but the processes, whose command lines may hold keys."""
    return (path for path in Path("/proc").iterdir() if not path.name.isdigit() and not path.is_symlink())


def _allow(ruleset: int, path: Path, access: int) -> None:
    with suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", access if path.is_dir() else access & _OF_FILES, descriptor)
        linux.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
