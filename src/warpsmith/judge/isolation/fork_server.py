"""The fork server, a process that has imported PyTorch and forks a sandbox for each job."""

import ctypes
import functools
import os
import pickle
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.judge.isolation import allowlist
from warpsmith.judge.isolation.sandbox import Limits, Sandbox
from warpsmith.judge.isolation.supervisor import Mechanism, SandboxConfig

# Where no sandbox works, "required" refuses to run anything, and "preferred", for trusted code, runs it unconfined.
SandboxPolicy = Literal["required", "preferred", "none"]

_MAIN = "import sys; from warpsmith.judge.isolation.supervisor import serve; serve(int(sys.argv[1]), *sys.argv[2:])"


class Confinement(NamedTuple):
    mechanism: Mechanism | None
    why_none: str | None = None


class ForkServer:
    """The judge's handle on the fork server.

    The server is a new interpreter, so its memory has never held a seed, an expected output or a GPU context.
    """

    def __init__(self, modules: Sequence[str], policy: SandboxPolicy, *, gpu: bool) -> None:
        if policy not in get_args(SandboxPolicy):
            raise ArgumentError(f"sandbox is {policy!r}; it should be 'required', 'preferred' or 'none'")
        self._modules, self._policy, self._gpu = modules, policy, gpu
        self._start()

    @functools.cached_property
    def confinement(self) -> Confinement:
        """The first mechanism that works here. Raises if there is none, and the policy requires one."""
        if self._policy == "none":
            return Confinement(None, "it is turned off")
        obstacles = []
        for mechanism in get_args(Mechanism):
            if not (obstacle := self._probe(mechanism)):
                return Confinement(mechanism)
            obstacles.append(obstacle)
        why = " and ".join(obstacles)
        if self._policy == "required":
            raise DeviceError(
                f"untrusted code needs a sandbox, and {why}. Install bubblewrap; or, to run it with all your rights,"
                " give `warpsmith judge` the option `--sandbox none`, or a plan the setting `sandbox: none`"
            )
        return Confinement(None, why)

    def fork(
        self,
        job: Callable[..., None],
        limits: Limits,
        descriptors: Sequence[int] = (),
        *,
        writable: Sequence[Path] = (),
    ) -> Sandbox:
        """Call `job(channel, *descriptors)` in a fresh process; the channel is a socket's descriptor."""
        return self._fork(job, limits, descriptors, writable, self.confinement.mechanism)

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _probe(self, mechanism: Mechanism) -> str | None:
        if mechanism == "bubblewrap" and not shutil.which("bwrap"):
            return "bubblewrap is not installed"
        try:
            with self._fork(_open_driver if self._gpu else os.close, Limits(), (), (), mechanism) as probe:
                if probe.wait() == 0:
                    return None
                complaint = probe.log()
        except DeviceError as error:
            complaint = str(error)
        return f"{mechanism} does not work here ({complaint.strip().rpartition(os.linesep)[2]})"

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, str(theirs.fileno()), *self._modules],
                env=allowlist.environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the judge, which then closes this
            )

    def _fork(
        self,
        job: Callable[..., None],
        limits: Limits,
        descriptors: Sequence[int],
        writable: Sequence[Path],
        mechanism: Mechanism | None,
    ) -> Sandbox:
        if self._process.poll() is not None:
            self.close()
            self._start()

        def launch(scratch: str, lifeline: int, log: int, channel: int) -> None:
            folders = tuple(str(folder.absolute()) for folder in writable)
            config = SandboxConfig(mechanism, self._gpu, limits.memory_bytes, scratch, folders)
            # The job is passed as a file, so that its content never enters the fork server's memory.
            with os.fdopen(os.memfd_create("job"), "w+b") as file:
                pickle.dump(job, file)
                file.seek(0)
                sent = [lifeline, log, file.fileno(), channel, *descriptors]
                socket.send_fds(self._control, [pickle.dumps(config)], sent)

        return Sandbox(launch, limits)


def _open_driver(channel: int) -> None:
    if code := ctypes.CDLL("libcuda.so.1").cuInit(0):
        raise OSError(f"CUDA fails to start inside it, with error {code}")
