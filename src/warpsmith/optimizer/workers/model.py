"""The worker that asks a language model for a kernel, shows it the verdict, and asks again.

Each question is written afresh from the best kernel and the latest verdict, so the context never grows, and a job that
is resumed carries on from its ledger.
"""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge import load_problem
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import Solution, solution_from_source
from warpsmith.optimizer.settings import ModelSettings
from warpsmith.optimizer.task import Attempt, BackOff, Exhausted, Proposal, Submit, Task
from warpsmith.optimizer.workers import documentation, prompt
from warpsmith.optimizer.workers.chat import CHARACTERS_PER_TOKEN, Chat, Reply, TooLong
from warpsmith.optimizer.workers.languages import Language, language_for, language_of
from warpsmith.optimizer.workers.prompt import Priority, Section

_MIN_REPLY, _MAX_REPLY = 256, 32_000  # tokens
_TRIES = 3  # for a reply with a whole kernel in it
_PASSAGES = 6
_EXAMPLES = 2  # the lessons whose code is shown
_SHRINKING = 0.7  # of the context, each time that the server finds it too large

_FORMAT = """\
Reply with one line that says what you changed, then the whole file in one fenced code block. It must define `run`. \
Write no patch, no `main` and no tests."""
_CUT_OFF = "Your last reply was cut off at the limit on its length. Think less, and write a shorter kernel."
_NO_KERNEL = "Your last reply had no fenced code block that defines `run`."

_THINKING = re.compile(r"\A.*</think>", re.DOTALL)
_BLOCK = re.compile(r"^[ \t]*(`{3,})[^`\n]*\n(.*?)^[ \t]*\1[ \t\r]*$", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"\brun\s*[(=]|\bclass ModelNew\b")


class TokenBudget:
    """The token budget that a worker's copies share. A request reserves its largest possible cost in advance."""

    def __init__(self, tokens: int | None) -> None:
        self._lock = threading.Lock()
        self._limit = tokens or math.inf
        self._spent = self._reserved = 0

    def catch_up(self, in_ledger: int) -> None:
        with self._lock:
            self._spent = max(self._spent, in_ledger)

    def spend(self, tokens: int) -> None:
        with self._lock:
            self._spent += tokens

    @contextmanager
    def reserve(self, question: int, reply: int) -> Iterator[int]:
        """Reserve tokens for one request. Yields the number that the reply may take."""
        with self._lock:
            left = self._limit - self._spent - question
            if left < _MIN_REPLY:
                raise Exhausted("the token budget is spent")
            reply = int(min(reply, left))
            if left - self._reserved < reply:
                raise BackOff(5, "other requests may take the rest of the token budget")
            self._reserved += question + reply
        try:
            yield reply
        finally:
            with self._lock:
                self._reserved -= question + reply


class ModelWorker:
    def __init__(self, settings: ModelSettings, budget: TokenBudget) -> None:
        self._chat, self._budget, self._context = Chat(settings), budget, settings.context
        self._unreported = 0  # tokens that no proposal has carried to the ledger yet

    def check(self) -> str:
        reply = self._chat.ask("Reply with the one word: ready", 64, threading.Event())
        return f"{self._chat.name} answers, in {reply.tokens} tokens"

    def accepts(self, task: Task) -> bool:
        return language_for(task).runs_on(task.device)

    def work(self, task: Task, submit: Submit, stop: threading.Event) -> None:
        problem = load_problem(task.problem)
        self._budget.catch_up(task.tokens_spent)
        for _ in range(task.attempts):
            proposal = self._propose(task, problem, stop)
            outcome = submit(proposal)
            attempt = Attempt(outcome.attempt, "model", "", proposal, outcome)
            self._unreported = 0
            task = replace(task, history=(*task.history, attempt))
            if outcome.leads:
                task = replace(task, best=attempt, parent=None)

    def _propose(self, task: Task, problem: Problem, stop: threading.Event) -> Proposal:
        """Ask for a kernel.

        The last bad reply is proposed anyway, so that a useless model still uses up its attempts.
        """
        language, sections, complaint = language_for(task), _sections(task, problem), ""
        for _ in range(_TRIES):
            reply = self._ask(
                [*sections, Section("Your reply", f"{_FORMAT} {complaint}".strip(), Priority.ESSENTIAL)], stop
            )
            text = _THINKING.sub("", reply.text)
            if solution := _kernel(text, language):
                prose = _BLOCK.sub("", text).strip()
                return Proposal(solution, note=prose.partition("\n")[0][:200], tokens=self._unreported)
            complaint = _CUT_OFF if reply.cut_off else _NO_KERNEL
        solution = solution_from_source(f"kernel{language.suffix}", "run = None").with_entry_source(text)
        return Proposal(solution, note="a reply with no whole kernel", tokens=self._unreported)

    def _ask(self, sections: list[Section], stop: threading.Event) -> Reply:
        context = self._context
        while True:
            room = context - min(context // 3, _MAX_REPLY)
            message = "".join(map(str, prompt.fit(sections, room * CHARACTERS_PER_TOKEN)))
            question = len(message) // CHARACTERS_PER_TOKEN
            if context - question < _MIN_REPLY:
                raise ArgumentError(
                    f"the plan's rules and the problem take about {question} tokens, and the context of "
                    f"{self._chat.name} holds {context}; it should have room for a reply too"
                )
            with self._budget.reserve(question, min(context - question, context // 2, _MAX_REPLY)) as allowed:
                try:
                    reply = self._chat.ask(message, allowed, stop)
                except TooLong:
                    context = int(context * _SHRINKING)
                    continue
                self._budget.spend(reply.tokens)
            self._context = context
            self._unreported += reply.tokens
            return reply


def _sections(task: Task, problem: Problem) -> list[Section]:
    sections, start = prompt.sections(task, problem), "parent" if task.parent else "best"
    for role, (solution, said) in prompt.kernels(task).items():
        priority = Priority.KERNEL if role == start else Priority.GUIDE
        sections.append(Section(prompt.TITLES[role], f"{prompt.listing(solution)}\n{said}", priority))
    sections.append(
        Section("What won on similar problems", "\n".join(f"- {one}" for one in task.lessons), Priority.HELPFUL)
    )
    for lesson in task.lessons[:_EXAMPLES]:
        sections.append(Section(f"The winner of {lesson.problem}", prompt.fenced(lesson.source), Priority.HELPFUL))
        if lesson.diff:
            sections.append(
                Section(f"The largest gain on {lesson.problem}", prompt.fenced(lesson.diff), Priority.HELPFUL)
            )
    written = [
        attempt
        for attempt in task.history
        if attempt.proposal.tokens and language_of(attempt.proposal.solution) in (language_for(task), None)
    ]
    trouble = ""
    if written and (not task.best or written[-1].proposal != task.best.proposal):
        last = written[-1]
        trouble, priority = prompt.verdict(last.outcome), Priority.HELPFUL if last.outcome.passed else Priority.KERNEL
        sections.append(Section("Your last kernel", prompt.listing(last.proposal.solution), priority))
        sections.append(Section("The verdict on your last kernel", trouble, Priority.FEEDBACK))
    question = f"{task.name} {task.direction} {problem.source} {trouble}"
    for passage in documentation.relevant(task.docs, question, _PASSAGES):
        sections.append(Section(f"Documentation: {passage.file}", prompt.fenced(passage.text), Priority.HELPFUL))
    return sections


def _kernel(reply: str, language: Language) -> Solution | None:
    """Extract the longest code block that defines the entry. The others are usually excerpts or examples of use."""
    blocks = [code for _, code in _BLOCK.findall(reply) if _ENTRY.search(code)]
    if blocks:
        with suppress(FileError):
            return solution_from_source(f"kernel{language.suffix}", max(blocks, key=len))
    return None
