"""A coding agent's process: its command line, its time limit and its transcript."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import psutil

from warpsmith.optimizer.workers.mailbox import TASK_VARIABLE
from warpsmith.optimizer.workers.redaction import redact, secrets

_TRANSCRIPT_BYTES = 64 << 20
_LINE_BYTES = 1 << 20
_TAIL_CHARACTERS = 2000  # characters
_GRACE_SECONDS = 2

# The job holds the other end of standard input, so even `kill -9` of the job ends the agent's process group.
_EXIT_WITH_JOB = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec sh -c "$1" 3<&-'
_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?:\\.|[^\s'"\\;&|<>()])+""", re.DOTALL)
_TASK_FILE = re.compile(r"(\./)?(TASK|NOTES|problem|best|parent|partner|archive|similar|solution)[./]")

_LIMIT = re.compile(
    r"(usage|rate|session|weekly|daily|hour)[ _-]?limit|(hit|reached) your\b.{0,20}\blimit|too many requests"
    r"|quota.{0,20}(exceeded|exhausted)|(exceeded|exhausted|insufficient).{0,30}quota|resource_exhausted"
    r"|credit balance is too low|out of credits",
    re.IGNORECASE,
)
_WAIT = re.compile(r"(?:again|retry|resets?)[ -](?:in|after):? ((?:[\d.]+ ?[a-z]+,? ?(?:and )?)+)", re.IGNORECASE)
_UNITS = {"ms": 0.001, "d": 86400, "h": 3600, "m": 60, "s": 1}


def shell_command(run: str, plan_folder: Path) -> str:
    """Expand a plan's `run`.

    `{task}` becomes one word however it is quoted, and files beside the plan get full paths.
    """

    def expand(found: re.Match[str]) -> str:
        piece = found[0]
        quote = piece[0] if piece[0] in "'\"" else ""
        word = piece.strip(quote)
        in_task = _TASK_FILE.match(word) or run[: found.start()].rstrip().endswith(">")
        if re.search(r"[./]", word) and not in_task and os.path.isfile(plan_folder / word):  # noqa: PTH113
            return shlex.quote(str(plan_folder.absolute() / word))
        variable = f"${{{TASK_VARIABLE}}}"
        return piece.replace("{task}", variable if quote == '"' else f'{quote}"{variable}"{quote}')

    return _PIECE.sub(expand, run)


class Agent:
    """A running agent. It works in the task's folder, and inherits the job's environment and credentials."""

    def __init__(
        self,
        command: str,
        task: Path,
        transcript: Path,
        seconds: float,
        stop: threading.Event,
        heartbeat: Callable[[], None],
    ) -> None:
        self.timed_out, self.output_tail = False, ""
        self.finished, self._leave = threading.Event(), threading.Event()
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])  # for warpsmith
        self._process = subprocess.Popen(
            ["sh", "-c", _EXIT_WITH_JOB, "sh", command],
            cwd=task,
            env=os.environ | {TASK_VARIABLE: str(task), "PATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._logger = threading.Thread(target=self._log_output, args=(self._process.stdout, transcript), daemon=True)
        self._logger.start()
        threading.Thread(target=self._watch, args=(time.monotonic() + seconds, stop, heartbeat), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave.set()
        self.finished.wait()

    @property
    def status(self) -> int:
        return self._process.returncode

    @property
    def at_limit(self) -> bool:
        return not self.timed_out and (self.status == os.EX_TEMPFAIL or bool(_LIMIT.search(self.output_tail)))

    @property
    def wait_asked(self) -> float:
        """The seconds in a message such as "try again in 2 hours 5 minutes", or zero if there is none."""
        phrase = "".join(_WAIT.findall(self.output_tail)[-1:]).lower()
        return sum(float(count) * _UNITS[unit] for count, unit in re.findall(r"(\d+(?:\.\d+)?) ?(ms|[dhms])", phrase))

    def _watch(self, deadline: float, stop: threading.Event, heartbeat: Callable[[], None]) -> None:
        """Enforce the time limit.

        This has a separate thread, because the worker's thread may be waiting for the judge.
        """
        try:
            while self._process.poll() is None and not stop.is_set() and not self._leave.wait(0.05):
                heartbeat()
                if time.monotonic() > deadline:
                    self.timed_out = True
                    break
            self._end()
        finally:
            self.finished.set()

    def _end(self) -> None:
        descendants = []  # some have process groups of their own
        if self._process.returncode is None:
            with suppress(psutil.Error, OSError, subprocess.TimeoutExpired):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
                os.killpg(self._process.pid, signal.SIGTERM)
                self._process.wait(_GRACE_SECONDS)
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._logger.join(_GRACE_SECONDS)  # a daemon that it left may hold the pipe open

    def _log_output(self, output: IO[bytes], transcript: Path) -> None:
        known = secrets()
        with output, transcript.open("wb", buffering=0) as file:
            while line := output.readline(_LINE_BYTES):
                text = redact(line.decode(errors="replace"), known)
                self.output_tail = (self.output_tail + text)[-_TAIL_CHARACTERS:]
                if file.tell() < _TRANSCRIPT_BYTES:
                    file.write(text.encode())
