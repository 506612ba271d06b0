"""The judge's handle on one untrusted process tree. Requests go in as pickles, and only short JSON comes out."""

import array
import fcntl
import json
import os
import pickle
import select
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import psutil

from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.judge.isolation import linux
from warpsmith.judge.isolation.supervisor import MESSAGE_BYTES
from warpsmith.judge.verdict import Rejection, Status

_WATCH_MILLISECONDS = 250
_SO_TIMESTAMPNS, _TIMESPEC = 35, struct.Struct("qq")
_LOG_BYTES = 16 << 10
_START_SECONDS = 300  # the first fork waits for PyTorch's import, perhaps from a network disk
_STOP_SECONDS = 0.1
_END_SECONDS = 30  # the driver can be slow to destroy a GPU context


@dataclass(frozen=True)
class Limits:
    seconds: float = 300.0  # for each step of a build, and for all the calls of one workload
    memory_bytes: int = field(default_factory=lambda: int(psutil.virtual_memory().total) // 2)

    def __post_init__(self) -> None:
        if not self.seconds > 0:
            raise ArgumentError(f"the time limit is {self.seconds} seconds; it should be above zero")
        if not 0 < self.memory_bytes < 1 << 60:
            raise ArgumentError(f"the memory limit is {self.memory_bytes} bytes; it should be from 1 to 2**60")


class Reply(NamedTuple):
    fields: dict[str, Any]
    descriptors: list[int]  # they stay open until another reply brings some
    # By `time.time`: when the job was resumed, when Linux saw it reply, and when the judge had signalled it to stop.
    start: float
    sent: float
    end: float


class Sandbox:
    """A running job and its descendants, under limits on time and memory."""

    def __init__(self, launch: Callable[[str, int, int, int], None], limits: Limits) -> None:
        self._limits = limits
        self._members: list[psutil.Process] = []
        self._pids: set[int] = set()  # of the whole machine, when `_members` was last right
        self.reset_timeout(limits.seconds)
        with ExitStack() as held:
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="warpsmith-", ignore_cleanup_errors=True))
            self._log = held.enter_context(tempfile.TemporaryFile())
            fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # or a write after `log` would leave a hole
            self._channel, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._lifeline, lifeline = socket.socketpair(type=socket.SOCK_SEQPACKET)
            held.enter_context(self._channel).setblocking(False)
            with suppress(OSError):  # without it, a reply is timed when the judge has it
                self._channel.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            held.enter_context(self._lifeline)
            with channel, lifeline:
                launch(scratch, lifeline.fileno(), self._log.fileno(), channel.fileno())
            if not (ids := self._from_supervisor(_START_SECONDS)):
                raise DeviceError(f"no process could be started for the solution: {self.log()}")
            self._received = held.enter_context(ExitStack())
            self._held = held.pop_all()
        self._supervisor, self._job = ids["supervisor"], ids["job"]
        self._helpers: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def alive(self) -> bool:
        return bool(psutil.pid_exists(self._job))

    def reset_timeout(self, seconds: float) -> None:
        """Restart the time limit, which counts only the time that the judge waits for this job."""
        self._seconds_allowed = self._seconds_left = seconds

    def ask(
        self, request: object, descriptors: Sequence[int] = (), *, spin_seconds: float = 0.0, receive: int = 0
    ) -> Reply:
        """Resume the processes until they answer `request`, then suspend them.

        The wait spins for `spin_seconds`. The reply may bring up to `receive` descriptors.
        """
        with suppress(OSError):  # a dead process is detected below
            socket.send_fds(self._channel, [pickle.dumps(request)], descriptors)
        start = time.time()
        self._signal(signal.SIGCONT)
        self._wait_for(self._channel, self._lifeline, spin_seconds=spin_seconds)
        self._signal(signal.SIGSTOP)
        end = time.time()
        message, received, sent = self._receive(receive)
        if not message:
            raise Rejection(Status.RUNTIME_ERROR, f"the process {_describe_exit(self._from_supervisor(1).get('exit'))}")
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(message), dict):
                return Reply(fields, received, start, sent if start < sent < end else end, end)
        raise Rejection(Status.REWARD_HACK, "the solution wrote to the judge's channel")

    def await_stop(self) -> None:
        """Wait until the job has taken the signal that suspends it. Only then is its processor time up to date."""
        deadline = time.monotonic() + _STOP_SECONDS
        while linux.running_threads(self._job) and time.monotonic() < deadline:
            os.sched_yield()

    def suspend_helpers(self) -> None:
        """Suspend bubblewrap's processes for good.

        Call it before untrusted code runs, when the job has started none.
        """
        self._helpers = {process for process in self._tree() if process.pid != self._job}
        for process in self._helpers:
            with suppress(psutil.Error):
                process.suspend()

    def freeze(self) -> None:
        """Find and suspend every process that the job has started."""
        pids = set(psutil.pids())
        if not pids <= self._pids:  # the search reads a file for every process of the machine
            self._members = [process for process in self._tree() if process not in self._helpers]
            self._signal(signal.SIGSTOP)
        self._pids = pids

    def cpu_seconds(self) -> dict[int, float]:
        """The processor time of each process that `freeze` has found."""
        return {process.pid: linux.cpu_seconds(process.pid) for process in self._members}

    def queued_seconds(self) -> float:
        return linux.queued_seconds(self._job)

    def wait(self) -> int:
        """Let the job run to its end, and return its exit code."""
        self._wait_for(self._lifeline)
        return self._from_supervisor(1).get("exit", 1)

    def log(self) -> str:
        """Returns what the processes have printed since the last call. The middle of a long log is cut."""
        descriptor, half = self._log.fileno(), _LOG_BYTES // 2
        size = os.fstat(descriptor).st_size
        text = os.pread(descriptor, _LOG_BYTES, 0)
        if size > _LOG_BYTES:
            text = text[:half] + b"\n[...]\n" + os.pread(descriptor, half, size - half)
        os.ftruncate(descriptor, 0)
        return text.decode(errors="replace")

    def close(self) -> None:
        """Kill every process, and wait. The supervisor does so too, but an unconfined job may have killed it."""
        with self._held:
            for process in {*self._members, *self._tree()}:
                with suppress(psutil.Error):
                    process.kill()
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            while self._from_supervisor(_END_SECONDS):
                pass

    def _receive(self, descriptors: int) -> tuple[bytes, list[int], float]:
        """A message, the descriptors that came with it, and the time at which it was sent."""
        room = socket.CMSG_SPACE(_TIMESPEC.size) + (socket.CMSG_SPACE(4 * descriptors) if descriptors else 0)
        try:
            message, parts, _, _ = self._channel.recvmsg(MESSAGE_BYTES, room)
        except OSError:
            return b"", [], 0.0
        extras = {kind: data for _, kind, data in parts}
        if received := list(array.array("i", extras.get(socket.SCM_RIGHTS, b""))):
            self._received.close()
            for descriptor in received:
                self._received.callback(os.close, descriptor)
        seconds, nanoseconds = _TIMESPEC.unpack(extras.get(_SO_TIMESTAMPNS, bytes(_TIMESPEC.size)))
        return message, received, seconds + nanoseconds / 1e9

    def _wait_for(self, *sockets: socket.socket, spin_seconds: float = 0.0) -> None:
        poll = select.poll()
        for watched in sockets:
            poll.register(watched, select.POLLIN)
        deadline, spin_until = (time.monotonic() + seconds for seconds in (self._seconds_left, spin_seconds))
        while time.monotonic() < spin_until and not poll.poll(0):
            os.sched_yield()
        while not poll.poll(_WATCH_MILLISECONDS) and time.monotonic() < deadline:
            if self._resident_bytes() > self._limits.memory_bytes:
                limit = self._limits.memory_bytes / 2**30
                raise Rejection(Status.RUNTIME_ERROR, f"it used more than the memory limit of {limit:.3g} GiB")
        self._seconds_left = deadline - time.monotonic()
        if self._seconds_left <= 0:
            raise Rejection(Status.TIMEOUT, f"it ran past the time limit of {self._seconds_allowed:g} seconds")

    def _resident_bytes(self) -> int:
        """The private memory of the processes, which leaves out libraries and the buffer shared with the judge."""
        total = 0
        for process in self._tree():
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - memory.shared
        return total

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._job, number)
        for process in self._members:
            if process.pid != self._job:
                with suppress(psutil.Error):
                    process.send_signal(number)

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return list(psutil.Process(self._supervisor).children(recursive=True))
        return []

    def _from_supervisor(self, seconds: float) -> dict[str, int]:
        self._lifeline.settimeout(seconds)
        with suppress(OSError):
            return dict(json.loads(self._lifeline.recv(MESSAGE_BYTES) or "{}"))
        return {}


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "hung up on the judge"
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
