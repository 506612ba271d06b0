"""Filters on system calls, as classic BPF programs."""

import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
from collections.abc import Collection, Mapping

from warpsmith.judge.isolation import linux

Program = list[tuple[int, int, int, int]]  # an operation, how far to jump if true and if false, and an operand
Call = tuple[int | None, int | None]  # its number on x86-64 and on AArch64
Filter = Mapping[Call, Program]

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the place in a `Call`, and AUDIT_ARCH
_FIRST_UNKNOWN = 452  # fchmodat2. Later calls were not reviewed, and C libraries do without them.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in seccomp_data
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 15, 0x8901, 0x8902

_ALLOW: Program = [(_RETURN, 0, 0, 0x7FFF0000)]


def fail(code: int) -> Program:
    """With zero, the call does nothing and reports success."""
    return [(_RETURN, 0, 0, 0x50000 | code)]


def _where(argument: int, values: Collection[int], then: Program, otherwise: Program, mask: int = 2**32 - 1) -> Program:
    tests = [(_IF_EQUAL, len(values) - 1 - place + len(otherwise), 0, value) for place, value in enumerate(values)]
    return [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_AND, 0, 0, mask), *tests, *otherwise, *then]


_DENY = fail(errno.EPERM)

# Linkers and `shutil.copy` set the modes of their own files, so these calls are ignored where others are refused.
FILES = dict[Call, Program].fromkeys(
    [
        *((90, None), (91, 52), (268, 53)),  # chmod, fchmod, fchmodat
        *((92, None), (93, 55), (94, None), (260, 54)),  # chown, fchown, lchown, fchownat
        *((132, None), (235, None), (261, None), (280, 88)),  # utime, utimes, futimesat, utimensat
        *((188, 5), (189, 6), (190, 7), (197, 14), (198, 15), (199, 16)),  # setxattr, removexattr and their kin
    ],
    fail(0),
)

# CUDA listens on a local socket. Datagrams are left out, since they reach an address without `connect`.
_LOCAL_STREAM = _where(
    0, [socket.AF_UNIX], _where(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], _ALLOW, _DENY, mask=0xF), _DENY
)
NETWORK: dict[Call, Program] = {
    (41, 198): _LOCAL_STREAM,  # socket
    (53, 199): _LOCAL_STREAM,  # socketpair
    (42, 203): fail(errno.ENOENT),  # connect: CUDA looks for an MPS server, and carries on if there is none
    (425, 425): _DENY,  # io_uring_setup, whose operations no filter sees
}

PROCESSES = dict[Call, Program].fromkeys(
    [
        *((248, 217), (249, 218), (250, 219)),  # add_key, request_key, keyctl
        *((29, 194), (30, 196), (31, 195)),  # shmget, shmat, shmctl
        *((64, 190), (65, 193), (66, 191), (220, 192)),  # semget, semop, semctl, semtimedop
        *((68, 186), (69, 189), (70, 188), (71, 187)),  # msgget, msgsnd, msgrcv, msgctl
        *((240, 180), (241, 181)),  # mq_open, mq_unlink
    ],
    _DENY,
) | {(302, 261): _where(0, [0], _ALLOW, _DENY)}  # prlimit64, for the caller alone

# A solution could otherwise slow its baseline, or any program of the user's. A filter cannot tell the caller's threads
# from other processes, and libraries do set their threads by id, so a call that names an id is ignored and not refused.
_PRIO_PROCESS, _IOPRIO_WHO_PROCESS = 0, 1
SCHEDULING = dict[Call, Program].fromkeys(
    [(142, 118), (144, 119), (203, 122), (314, 274)],  # sched_setparam, _setscheduler, _setaffinity, _setattr
    _where(0, [0], _ALLOW, fail(0)),
) | {
    call: _where(0, [one_process], _where(1, [0], _ALLOW, fail(0)), fail(0))
    for call, one_process in (((141, 140), _PRIO_PROCESS), ((251, 30), _IOPRIO_WHO_PROCESS))  # setpriority, ioprio_set
}


def signals() -> dict[Call, Program]:
    """Signals reach only the process that calls this."""
    only_self = _where(0, [os.getpid()], _ALLOW, _DENY)
    return {
        **dict.fromkeys(
            [(62, 129), (234, 131), (129, 138), (297, 240)], only_self
        ),  # kill, tgkill, rt_(tg)sigqueueinfo
        **dict.fromkeys([(200, 130), (424, 424)], _DENY),  # tkill, pidfd_send_signal
        (72, 25): _where(1, [fcntl.F_SETOWN, _F_SETOWN_EX], _DENY, _ALLOW),  # fcntl, which can direct SIGIO
        (16, 29): _where(1, [_FIOSETOWN, _SIOCSPGRP], _DENY, _ALLOW),  # ioctl, likewise
    }


def install(calls: Filter) -> None:
    """For this thread and all that it starts. Calls that are not listed are allowed."""
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(f"system calls cannot be filtered on {platform.machine()}")
    place, architecture = _ARCHITECTURES[platform.machine()]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), *fail(errno.ENOSYS)]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_UNKNOWN), *fail(errno.ENOSYS)]
    for call, answer in calls.items():
        if (number := call[place]) is not None:
            program += [(_IF_EQUAL, 0, len(answer), number), *answer]
    program += _ALLOW
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    linux.libc("prctl", _PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
