"""The channel from `warpsmith judge` inside a task to the running job. It uses only files, for sandboxed agents.

    TASK/.judge/open        holds the problem's path, and is touched for as long as the job listens
    TASK/.judge/ID.json     a solution.json to judge; ID ends in .build, .check or .profile to do only that
    TASK/.judge/ID.answer   the verdict

Every file appears by a rename, so that none is ever read half written.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.judge.solution import Solution

TASK_VARIABLE = "WARPSMITH_TASK"

_SILENT_SECONDS = 60  # after which the job is taken to be dead
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Answer:
    text: str
    passed: bool = False
    traces: list[dict[str, Any]] = field(default_factory=list)
    judged: bool = False  # if not, the text says why


class Mailbox:
    def __init__(self, task: Path) -> None:
        self._task, self._folder = task, task / ".judge"
        self._open = self._folder / "open"

    # The agent's side.

    @classmethod
    def find(cls, *paths: Path) -> Self | None:
        """The mailbox of the running task that holds one of the paths, or that the environment names."""
        places = [place for path in paths for place in (path.resolve(), *path.resolve().parents)]
        places += [Path(named)] if (named := os.environ.get(TASK_VARIABLE)) else []
        return next((mailbox for mailbox in map(cls, places) if mailbox._listening()), None)

    def send(self, problem: Path, solution: Solution, mode: str = "judge") -> Answer:
        name = f"{time.time_ns()}-{os.getpid()}.{mode}"
        answer = self._folder / f"{name}.answer"
        try:
            expected = self._open.read_text(encoding="utf-8")
            if not problem.resolve().is_relative_to(self._task) and str(problem.resolve()) != expected:
                raise ArgumentError(f"the problem is {problem}; inside a task it should be the task's own")
            self._write(f"{name}.json", solution.to_json())
            while self._listening() and not answer.exists():
                time.sleep(_POLL_SECONDS)
            return Answer(**json.loads(answer.read_text(encoding="utf-8")))
        except FileNotFoundError:
            raise WarpsmithError("the job ended this task before it gave a verdict") from None
        except OSError as error:
            raise WarpsmithError(f"{self._folder} should be writable, to reach the job: {error.strerror}") from None

    def _listening(self) -> bool:
        with suppress(OSError):
            return time.time() - self._open.stat().st_mtime < _SILENT_SECONDS
        return False

    # The job's side. The agent may have put anything in the folder, or removed it.

    def open(self, problem: Path) -> None:
        self._folder.mkdir()
        self._write(self._open.name, str(problem.resolve()))

    def stay_open(self) -> None:
        with suppress(OSError):
            os.utime(self._open, follow_symlinks=False)

    def close(self) -> None:
        with suppress(OSError):
            if not self._folder.is_symlink():
                self._open.unlink()

    def requests(self) -> Iterator[Path]:
        if not self._folder.is_symlink():
            yield from sorted(path for path in self._folder.glob("*.json") if path.is_file() and not path.is_symlink())

    def answer(self, request: Path, answer: Answer) -> None:
        with suppress(OSError):
            request.unlink()
            self._write(f"{request.stem}.answer", json.dumps(asdict(answer)))

    def _write(self, name: str, text: str) -> None:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self._folder, delete=False) as file:
            os.fchmod(file.fileno(), 0o644)  # a sandbox may run as another user
            file.write(text)
        Path(file.name).replace(self._folder / name)
