"""The judge's handle on the warm process."""

import functools
import os
import pickle
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from warpsmith.errors import DeviceError
from warpsmith.judge.isolation import sandbox
from warpsmith.judge.isolation.cell import Cell, Limits
from warpsmith.judge.isolation.keeper import Rules

_MAIN = "import sys; from warpsmith.judge.isolation.keeper import serve; serve(int(sys.argv[1]), *sys.argv[2:])"


class WarmProcess:
    """A new interpreter, not a fork of the judge: it never held a seed, an expected output, a secret or a GPU."""

    def __init__(self, modules: Sequence[str], *, gpu: bool) -> None:
        self._modules, self._gpu = modules, gpu
        self._start()

    @functools.cached_property
    def why_unsandboxed(self) -> str | None:
        """Why jobs run without bubblewrap, or None if they run inside it."""
        if not shutil.which("bwrap"):
            return "bubblewrap is not installed"
        try:
            with self._fork(os.close, Limits(), (), (), sandboxed=True) as probe:
                if probe.wait() == 0:
                    return None
                complaint = probe.log()
        except DeviceError as error:
            complaint = str(error)
        return f"bubblewrap does not work here ({complaint.strip().rpartition(os.linesep)[2]})"

    def fork(
        self,
        job: Callable[..., None],
        limits: Limits,
        descriptors: Sequence[int] = (),
        *,
        writable: Sequence[Path] = (),
    ) -> Cell:
        """Call `job(channel, *descriptors)` in a fresh process; the channel is a socket's descriptor."""
        return self._fork(job, limits, descriptors, writable, sandboxed=self.why_unsandboxed is None)

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, str(theirs.fileno()), *self._modules],
                env=sandbox.environment(),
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
        *,
        sandboxed: bool,
    ) -> Cell:
        if self._process.poll() is not None:
            self.close()
            self._start()

        def launch(scratch: str, lifeline: int, log: int, channel: int) -> None:
            folders = tuple(str(folder.absolute()) for folder in writable)
            rules = Rules(sandboxed, self._gpu, limits.memory_bytes, scratch, folders)
            # As a file, so that only the job's own process ever reads it.
            with os.fdopen(os.memfd_create("job"), "w+b") as file:
                pickle.dump(job, file)
                file.seek(0)
                sent = [lifeline, log, file.fileno(), channel, *descriptors]
                socket.send_fds(self._control, [pickle.dumps(rules)], sent)

        return Cell(launch, limits)
