"""The ledger stores every attempt of a job in SQLite. The job's other results can be rebuilt from it."""

import fcntl
import functools
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from string import Template
from typing import Any, NamedTuple, Self

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.jit.cache import fingerprint
from warpsmith.judge import Finding, Status
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.identity import code_key, kernel_key
from warpsmith.optimizer.task import Attempt, Duel, Outcome, Proposal, WorkloadResult

VERSION = 2
FILE = "ledger.sqlite"

_APPLICATION = int.from_bytes(b"Warp")
_SCHEMA, _MIGRATION = (Path(__file__).with_name(name) for name in ("ledger.sql", "ledger_from_1.sql"))
_PAGE = 10_000  # rows that a scan holds at once
_RECENT = 20  # a history carries the logs and workloads of only its last attempts
_FIGURES = ("seconds", "speedup", "low", "high", "finding", "fraction", "binding_unit", "spread")
_MAX_DUELS = 3  # for one challenger, while they are inconclusive
_NOTE_CHARACTERS = 4_000

# A verdict that says something of the code, and not of the machine at that moment, holds for the same code again.
_LASTING = (
    "same_as IS NULL AND (status LIKE 'INCORRECT%' OR status = 'REWARD_HACK'"
    f" OR (status = 'PASSED' AND finding != '{Finding.INCONCLUSIVE}'))"
)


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
    parent: int | None = None
    kernel: str = ""
    same_as: int | None = None
    cost: float = 0.0
    lead: int | None = None  # if it has led its problem, a number that is higher for each later leader
    gain: float | None = None  # how many times as fast it was, in the duel that it won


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

    def record(
        self,
        problem: int,
        worker: str,
        direction: str,
        proposal: Proposal,
        outcome: Outcome,
        *,
        parent: int | None = None,
        same_as: int | None = None,
        cost: float = 0.0,
    ) -> Score:
        """Store an attempt. It is on disk when this returns."""
        solution, note = proposal.solution, _text(" ".join(proposal.note.split())[:300])
        source = solution.model_dump_json(exclude_none=True)
        digest = fingerprint([source])
        said = problem, worker, direction, note, digest, json.dumps(proposal.defines), proposal.tokens
        origin = parent, kernel_key(solution), code_key(solution, proposal.defines), outcome.binary, same_as, cost
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO solutions VALUES (?, ?)", (digest, source))
            number = database.execute(f"INSERT INTO attempts VALUES (NULL{',?' * 13})", (*said, *origin)).lastrowid
            assert number is not None
            self._add_verdict(number, 0, outcome)
        return self.score(number)

    def record_duel(self, duel: Duel) -> None:
        with self._transaction() as database:
            database.execute(f"INSERT INTO duels ({', '.join(Duel._fields)}) VALUES (?,?,?,?,?,?,?)", duel)

    def confirm(self, number: int, outcome: Outcome) -> None:
        """Store an attempt's second verdict. A leader that fails later still has that failure in its place."""
        with self._transaction() as database:
            for table in ("verdicts", "remarks", "workloads"):
                database.execute(f"DELETE FROM {table} WHERE attempt = ? AND again", (number,))
            self._add_verdict(number, 1, outcome)

    def scores(self) -> Iterator[Score]:
        """Yields the score of every attempt, oldest first."""
        last = 0
        while rows := self._rows("SELECT * FROM scores WHERE number > ? ORDER BY number LIMIT ?", last, _PAGE):
            yield from map(Score._make, rows)
            last = rows[-1][0]

    def score(self, number: int) -> Score:
        return Score(*self._rows("SELECT * FROM scores WHERE number = ?", number)[0])

    def leaders(self, problem: int) -> list[Score]:
        """The attempts that have led a problem and still pass, the present leader first."""
        rows = self._rows("SELECT * FROM scores WHERE problem = ? AND lead ORDER BY lead DESC", problem)
        return list(map(Score._make, rows))

    def leader(self, problem: int) -> Score | None:
        return next(iter(self.leaders(problem)), None)

    def winner(self, problem: int) -> Score | None:
        """The latest leader that has been judged again."""
        return next((score for score in self.leaders(problem) if score.confirmed), None)

    def challenger(self, problem: int, speedup: float) -> Score | None:
        """The fastest attempt above `speedup` that has had no duel which settled the matter."""
        rows = self._rows(
            "SELECT * FROM scores AS own WHERE problem = ? AND status = 'PASSED' AND speedup > ? AND same_as IS NULL"
            " AND lead IS NULL AND (SELECT total(iif(finding = ?, 1, ?)) FROM duels WHERE challenger = own.number"
            " AND (SELECT status FROM standing WHERE number = holder) = 'PASSED') < ?"
            " ORDER BY speedup DESC, number LIMIT 1",
            *(problem, speedup, Finding.INCONCLUSIVE.value, _MAX_DUELS, _MAX_DUELS),
        )
        return Score(*rows[0]) if rows else None

    def last_duel(self, challenger: int) -> Duel | None:
        query = f"SELECT {', '.join(Duel._fields)} FROM duels WHERE challenger = ? ORDER BY number DESC LIMIT 1"
        return next(map(Duel._make, self._rows(query, challenger)), None)

    def judged_code(self, problem: int, proposal: Proposal) -> int | None:
        """An attempt with the same code, whose verdict still holds."""
        query = f"SELECT min(number) FROM standing WHERE code = ? AND +problem = ? AND {_LASTING}"
        number: int | None = self._rows(query, code_key(proposal.solution, proposal.defines), problem)[0][0]
        return number

    def has_code(self, problem: int, proposal: Proposal) -> bool:
        key = code_key(proposal.solution, proposal.defines)
        return bool(self._rows("SELECT 1 FROM attempts WHERE code = ? AND +problem = ? LIMIT 1", key, problem))

    def judged_binaries(self, problem: int) -> dict[str, int]:
        """The attempt that had each binary, where its verdict still holds."""
        query = f"SELECT binary, number FROM standing WHERE problem = ? AND binary != '' AND {_LASTING}"
        return dict(self._rows(query, problem))

    def fastest_on(self, problem: int, place: int, count: int) -> list[tuple[int, float]]:
        """The attempts with the highest assured speed-ups on one workload, each with that speed-up."""
        return self._rows(
            "SELECT number, workloads.low FROM standing JOIN workloads USING (attempt, again) WHERE problem = ?"
            " AND place = ? AND standing.status = 'PASSED' AND same_as IS NULL AND finding != ?"
            " AND workloads.low IS NOT NULL ORDER BY workloads.low DESC, number LIMIT ?",
            *(problem, place, Finding.INCONCLUSIVE.value, count),
        )

    def add_note(self, problem: int, worker: str, text: str) -> None:
        if text := _text(text.strip()[:_NOTE_CHARACTERS]):
            with self._transaction() as database:
                database.execute("INSERT OR IGNORE INTO notes VALUES (?, ?, ?)", (problem, worker, text))

    def notes(self, problem: int, count: int) -> list[str]:
        """Returns a problem's last `count` notes, oldest first."""
        rows = self._rows("SELECT text FROM notes WHERE problem = ? ORDER BY rowid DESC LIMIT ?", problem, count)
        return [text for (text,) in reversed(rows)]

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

        def run(script: str) -> None:
            marks = f"PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {VERSION};"
            self._database.executescript(f"BEGIN; {script} {marks} COMMIT;")

        if not one("SELECT count(*) FROM sqlite_master"):
            run(_SCHEMA.read_text())
        if one("PRAGMA application_id") != _APPLICATION:
            raise FileError(f"{self.path} is another program's database; choose another folder")
        if one("PRAGMA user_version") == 1:
            read = functools.lru_cache(256)(Solution.model_validate_json)
            self._database.create_function("kernel_key", 1, lambda text: kernel_key(read(text)))
            self._database.create_function("code_key", 2, lambda text, knobs: code_key(read(text), json.loads(knobs)))
            run(Template(_MIGRATION.read_text()).substitute(schema=_SCHEMA.read_text()))
        if (version := one("PRAGMA user_version")) != VERSION:
            raise FileError(f"{self.path} is a ledger of version {version}; this Warpsmith reads 1 and {VERSION}")
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")

    def _add_verdict(self, number: int, again: int, outcome: Outcome) -> None:
        figures = [getattr(outcome, name) for name in _FIGURES]
        words = (_text(outcome.reason), json.dumps(outcome.notes), outcome.hardware, _text(outcome.log))
        self._database.execute(
            f"INSERT INTO verdicts (attempt, again, status, {', '.join(_FIGURES)}) VALUES (?,?,?{',?' * len(figures)})",
            (number, again, outcome.status.value, *figures),
        )
        self._database.execute("INSERT INTO remarks VALUES (?,?,?,?,?,?)", (number, again, *words))
        self._database.executemany(
            f"INSERT INTO workloads VALUES (?,?,?{',?' * len(WorkloadResult._fields)})",
            [(number, again, place, *result) for place, result in enumerate(outcome.workloads)],
        )

    def _attempts(self, condition: str, value: int, count: int) -> list[Attempt]:
        rows = self._rows(
            "SELECT number, again, worker, direction, parent, solution, defines, note, tokens, binary, status, reason,"
            f" notes, hardware, {', '.join(_FIGURES)}"
            f" FROM standing JOIN remarks USING (attempt, again) WHERE {condition} ORDER BY number DESC LIMIT ?",
            value,
            count,
        )
        sources: dict[str, Solution] = {}  # a search tries one source many times
        attempts: list[Attempt] = []
        for number, again, worker, direction, parent, digest, defines, note, tokens, *verdict in rows:
            binary, status, reason, notes, hardware, *figures = verdict
            if digest not in sources:
                [(source,)] = self._rows("SELECT json FROM solutions WHERE digest = ?", digest)
                sources[digest] = Solution.model_validate_json(source)
            log, workloads = "", []
            if len(attempts) < _RECENT:
                [(log,)] = self._rows("SELECT log FROM remarks WHERE attempt = ? AND again = ?", number, again)
                workloads = self._rows("SELECT * FROM workloads WHERE attempt = ? AND again = ?", number, again)
            outcome = Outcome(
                status=Status(status),
                reason=reason,
                log=log,
                notes=tuple(json.loads(notes)),
                hardware=hardware,
                workloads=tuple(WorkloadResult(*row[3:]) for row in workloads),
                binary=binary,
                **dict(zip(_FIGURES, figures, strict=True)),
            )
            proposal = Proposal(sources[digest], json.loads(defines), note, tokens)
            attempts.append(Attempt(number, worker, direction, proposal, outcome, parent))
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
