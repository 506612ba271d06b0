"""The ledger stores every attempt of a job in SQLite. The job's other results can be rebuilt from it."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.jit.cache import fingerprint
from warpsmith.judge import Status
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.task import Attempt, Outcome, Proposal

VERSION = 1
FILE = "ledger.sqlite"

_APPLICATION = int.from_bytes(b"Warp")
_SCHEMA = Path(__file__).with_name("ledger.sql")
_PAGE = 10_000  # rows that a scan holds at once
_RECENT_LOGS = 20  # a history carries the logs of only its last attempts


class Score(NamedTuple):
    """An attempt without its text. Once it has been judged again, the figures are those of the slower judging."""

    number: int
    problem: int
    worker: str
    direction: str
    note: str
    defines: str  # as JSON
    tokens: int
    status: str
    seconds: float | None
    speedup: float | None
    fraction: float | None
    binding_unit: str | None
    confirmed: bool


class Ledger:
    """The open ledger of one job. It is thread-safe, and a second job in the same folder is refused."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self._lock = threading.RLock()
        with ExitStack() as held:
            held.enter_context(_claim(folder))
            try:
                self._database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
                held.callback(self._database.close)
                self._prepare()
            except sqlite3.Error as error:
                raise FileError(f"{self.path} cannot be read as a ledger: {error}. It is left as it was") from None
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._held.close()

    def problem(self, name: str, identity: str) -> int:
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO problems (name, identity) VALUES (?, ?)", (name, identity))
        return int(self._rows("SELECT id FROM problems WHERE name = ? AND identity = ?", name, identity)[0][0])

    def record(self, problem: int, worker: str, direction: str, proposal: Proposal, outcome: Outcome) -> Score:
        """Store an attempt. It is on disk when this returns."""
        source = proposal.solution.model_dump_json(exclude_none=True)
        digest = fingerprint([source])
        note = _text(" ".join(proposal.note.split())[:300])
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO solutions VALUES (?, ?)", (digest, source))
            number = database.execute(
                "INSERT INTO attempts (problem, worker, direction, note, solution, defines, tokens)"
                " VALUES (?,?,?,?,?,?,?)",
                (problem, worker, direction, note, digest, json.dumps(proposal.defines), proposal.tokens),
            ).lastrowid
            assert number is not None
            self._add_verdict(number, 0, outcome)
        return Score(*self._rows("SELECT * FROM scores WHERE number = ?", number)[0])

    def confirm(self, number: int, outcome: Outcome) -> None:
        with self._transaction():
            self._add_verdict(number, 1, outcome)

    def scores(self) -> Iterator[Score]:
        """Yields the score of every attempt, oldest first."""
        last = 0
        while rows := self._rows("SELECT * FROM scores WHERE number > ? ORDER BY number LIMIT ?", last, _PAGE):
            yield from map(Score._make, rows)
            last = rows[-1][0]

    def leaders(self, problem: int, count: int, *, confirmed: bool = False) -> list[Score]:
        """Returns the fastest attempts that passed, fastest first."""
        query = "SELECT * FROM scores WHERE problem = ? AND status = 'PASSED' AND confirmed >= ?"
        rows = self._rows(f"{query} ORDER BY speedup DESC, number LIMIT ?", problem, confirmed, count)
        return list(map(Score._make, rows))

    def attempt(self, number: int) -> Attempt:
        return self._attempts("number = ?", number, 1)[0]

    def history(self, problem: int, count: int) -> list[Attempt]:
        """Returns a problem's last `count` attempts, oldest first."""
        return self._attempts("problem = ?", problem, count)

    def workers(self) -> list[str]:
        """The labels of the workers that have made an attempt."""
        return [label for (label,) in self._rows("SELECT DISTINCT worker FROM attempts")]

    def note_event(self, source: str, message: str) -> None:
        with self._transaction() as database:
            database.execute("INSERT INTO events (source, message) VALUES (?, ?)", (source, _text(message)))

    def events(self, count: int) -> list[tuple[str, str, str]]:
        """Returns the last `count` events as (time, source, message), oldest first."""
        return self._rows("SELECT time, source, message FROM events ORDER BY rowid DESC LIMIT ?", count)[::-1]

    @property
    def seconds(self) -> float:
        """How long the job has run, over all its runs."""
        return float(self._rows("SELECT seconds FROM clock")[0][0])

    @seconds.setter
    def seconds(self, seconds: float) -> None:
        with self._transaction() as database:
            database.execute("UPDATE clock SET seconds = ?", (seconds,))

    def _prepare(self) -> None:
        def one(query: str) -> Any:
            return self._database.execute(query).fetchone()[0]

        if not one("SELECT count(*) FROM sqlite_master"):
            marks = f"PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {VERSION};"
            self._database.executescript(f"BEGIN; {_SCHEMA.read_text()} {marks} COMMIT;")
        if one("PRAGMA application_id") != _APPLICATION:
            raise FileError(f"{self.path} is another program's database; choose another folder")
        if (version := one("PRAGMA user_version")) != VERSION:
            raise FileError(f"{self.path} is a ledger of version {version}; this Warpsmith reads version {VERSION}")
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")

    def _add_verdict(self, number: int, again: int, outcome: Outcome) -> None:
        figures = (outcome.seconds, outcome.speedup, outcome.fraction, outcome.binding_unit, outcome.spread)
        words = (_text(outcome.reason), json.dumps(outcome.notes), outcome.hardware, _text(outcome.log))
        self._database.execute(
            "INSERT INTO verdicts (attempt, again, status, seconds, speedup, fraction, binding_unit, spread)"
            " VALUES (?,?,?,?,?,?,?,?)",
            (number, again, outcome.status.value, *figures),
        )
        self._database.execute("INSERT INTO remarks VALUES (?,?,?,?,?,?)", (number, again, *words))

    def _attempts(self, condition: str, value: int, count: int) -> list[Attempt]:
        rows = self._rows(
            "SELECT number, worker, direction, solution, defines, note, tokens, status, seconds, speedup, fraction,"
            " binding_unit, spread, reason, notes, hardware, again"
            f" FROM standing JOIN remarks USING (attempt, again) WHERE {condition} ORDER BY number DESC LIMIT ?",
            value,
            count,
        )
        sources: dict[str, Solution] = {}  # a search tries one source many times
        attempts: list[Attempt] = []
        for number, worker, direction, digest, defines, note, tokens, status, *verdict in rows:
            seconds, speedup, fraction, unit, spread, reason, notes, hardware, again = verdict
            if digest not in sources:
                [(source,)] = self._rows("SELECT json FROM solutions WHERE digest = ?", digest)
                sources[digest] = Solution.model_validate_json(source)
            log = ""
            if len(attempts) < _RECENT_LOGS:
                [(log,)] = self._rows("SELECT log FROM remarks WHERE attempt = ? AND again = ?", number, again)
            outcome = Outcome(
                status=Status(status),
                reason=reason,
                log=log,
                notes=tuple(json.loads(notes)),
                seconds=seconds,
                speedup=speedup,
                fraction=fraction,
                binding_unit=unit,
                spread=spread,
                hardware=hardware,
            )
            proposal = Proposal(sources[digest], json.loads(defines), note, tokens)
            attempts.append(Attempt(number, worker, direction, proposal, outcome))
        return attempts[::-1]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise LedgerError(f"{self.path}: {error}. Mend that, and the same command resumes") from None


class LedgerError(WarpsmithError):
    """The disk is full or has failed. A job that cannot record must stop."""


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Lock a job's folder. The operating system frees the lock when its holder dies, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "job.lock").open("a+")
    except OSError as error:
        raise FileError(f"{folder} cannot be the job's folder: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise FileError(f"another job (process {file.read()}) is running in {folder}") from None
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        yield


def _text(words: str) -> str:
    """Replace lone surrogates, which a worker's text can hold and SQLite refuses."""
    return words.encode(errors="replace").decode()
