"""The fork server's loop, and the supervisor that it forks for each job. No untrusted code runs in either."""

import importlib
import json
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

import psutil

from warpsmith.judge.isolation import allowlist, bubblewrap, landlock, linux

Mechanism = Literal["bubblewrap", "Landlock"]

MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 8
_MAX_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class SandboxConfig:
    mechanism: Mechanism | None
    gpu: bool
    memory_bytes: int
    scratch: str  # the job's home and working folder
    writable: tuple[str, ...]

    def paths(self) -> tuple[list[Path], list[Path], list[Path]]:
        """What the job may read, what it may write, and its devices."""
        writable = [Path(folder) for folder in (self.scratch, *self.writable)]
        return allowlist.readable(), writable, allowlist.gpu_devices() if self.gpu else []


def serve(control: int, *modules: str) -> None:
    """Import `modules`, then fork a supervisor for each request until the judge hangs up."""
    linux.hide_memory()
    for module in modules:
        importlib.import_module(module)
    _preload_triton()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are reaped as they end
    with socket.socket(fileno=control) as requests:
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, MESSAGE_BYTES, _MAX_DESCRIPTORS)
            if not message:
                os._exit(0)  # unloading PyTorch takes half a second
            _fork(_supervise, requests, pickle.loads(message), *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)


def _preload_triton() -> None:
    """Have Triton hash its compiler now, as it would otherwise do again in every solution's process."""
    with suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()


def _supervise(requests: socket.socket, config: SandboxConfig, lifeline: int, log: int, job: int, *passed: int) -> None:
    """Start the job, and report its id and later its exit code.

    Every descendant is killed when the job ends or the judge hangs up.
    """
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    linux.adopt_orphans()
    os.dup2(log, 1)
    os.dup2(log, 2)
    judge = socket.socket(fileno=lifeline)
    try:
        pid = _start(config, job, passed)
        for descriptor in passed:
            os.close(descriptor)
        judge.send(json.dumps({"supervisor": os.getpid(), "job": pid}).encode())

        def watch() -> None:
            with suppress(OSError):
                judge.recv(1)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()
        _, status = os.waitpid(pid, 0)
        with suppress(OSError):
            judge.send(json.dumps({"exit": os.waitstatus_to_exitcode(status)}).encode())
    except OSError as error:
        print(error, file=sys.stderr)
    finally:
        _kill_descendants()


def _start(config: SandboxConfig, job: int, passed: tuple[int, ...]) -> int:
    """Start the job, and return its id.

    Only a child can enter a PID namespace, so this forks twice and the supervisor adopts the job as an orphan.
    """
    namespace_pid = bubblewrap.open_namespaces(*config.paths()) if config.mechanism == "bubblewrap" else 0
    reader, writer = os.pipe()

    def enter() -> None:
        if namespace_pid:
            linux.join_namespaces(namespace_pid)
        os.write(writer, b"%d" % _fork(_run, config, job, passed))

    os.waitpid(_fork(enter), 0)
    os.close(writer)
    if not (pid := os.read(reader, 32)):
        raise OSError("the job's process could not be started")
    return int(pid)


def _run(config: SandboxConfig, job: int, passed: tuple[int, ...]) -> None:
    os.setsid()
    kept = sorted({0, 1, 2, job, *passed})
    for low, high in zip(kept, [*kept[1:], kept[-1] + 1024], strict=True):
        os.closerange(low + 1, high)
    os.chdir(config.scratch)
    # The judge watches the resident memory of the whole tree. This stops one allocation from outrunning it.
    data = psutil.Process().memory_info().data + config.memory_bytes
    for limit, value in (
        (resource.RLIMIT_DATA, data),
        (resource.RLIMIT_FSIZE, _MAX_FILE_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    linux.drop_privileges(keep_file_access=config.mechanism != "bubblewrap")
    if config.mechanism == "Landlock":
        landlock.confine(*config.paths())  # while HOME is still the folder to keep out
    os.environ.update(HOME=config.scratch, TMPDIR=config.scratch)
    with os.fdopen(job, "rb") as file:
        function = pickle.load(file)
    function(*passed)


def _kill_descendants() -> None:
    """Kill descendants until none is left, since a process may fork between the listing and the signal."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _fork(function: Callable[..., None], *arguments: object) -> int:
    return os.fork() or _exit_after(function, *arguments)


def _exit_after(function: Callable[..., None], *arguments: object) -> NoReturn:
    code = 1
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
