"""Requests under way. Nothing here steps the engine or waits, so a thread and a coroutine run them alike."""

import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from pydantic_core import from_json

from warpsmith.chat.answer import Answer, Ending
from warpsmith.chat.completion import Completion, Outcome, Reason, ThinkTags
from warpsmith.chat.formats import Call, Piece
from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.engine.core import EngineCore

_OPEN_REQUESTS = 2 * MAX_SEQUENCES  # each is looked at after every step, so a long batch joins the engine bit by bit
_REASONS: dict[Ending, Reason] = {"end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}


class Request:
    """A completion in the making. With an `answer`, each token is parsed and checked for stop strings as it comes."""

    def __init__(self, completion: Completion, answer: Answer | None = None, own_ends: Collection[int] = ()) -> None:
        """`own_ends` are the model's end tokens. Any other may end an answer before it fits its schema."""
        self.completion, self.answer, self.sequence = completion, answer, completion.sequence
        self.has_ended, self._own_ends = False, own_ends
        self._pieces: list[Piece] = []

    @contextmanager
    def running(self, core: EngineCore) -> Iterator[None]:
        """Runs it alone, for a stream. Leaving early aborts it, and leaving at its end raises any failure."""
        try:
            core.add(self.sequence)
            yield
            self.sequence.raise_if_failed()
        finally:
            core.abandon(self.sequence)

    def has_news(self) -> bool:
        """Whether `read` has anything to do. Once it has, that stays so until `read` is called."""
        sequence, answer = self.sequence, self.answer
        has_tokens = answer is not None and len(sequence.tokens) > sequence.prompt_length + answer.tokens
        return has_tokens or sequence.finish_reason is not None

    def read(self) -> list[Piece]:
        """Takes in the tokens that have come, and returns their pieces."""
        sequence, answer, known = self.sequence, self.answer, len(self._pieces)
        self.has_ended = sequence.finish_reason is not None  # first, since another thread may be stepping
        if answer is None:
            return []
        for token in sequence.tokens[sequence.prompt_length + answer.tokens :]:
            if token in sequence.end_tokens and sequence.finish_reason == "error":  # its grammar has failed
                break
            self._pieces += answer.push(token)
            if answer.ending:
                text = "".join(map(ThinkTags().write, self._pieces))
                calls = list(_calls_in(self._pieces, is_cut=answer.ending == "length"))
                whole = self.text_of("text") if answer.ending == "end" and token in self._own_ends else None
                self.completion.settle(Outcome(text, calls, answer.tokens, _REASONS[answer.ending], whole))
                self.has_ended = True
                break
        return self._pieces[known:]

    def text_of(self, kind: str) -> str:
        return "".join(piece.text for piece in self._pieces if piece.kind == kind)


class Batch:
    """Requests that are wanted only when they have ended. Closing it aborts those that have not."""

    def __init__(self, core: EngineCore, requests: Iterable[Request]) -> None:
        self._core, self._left = core, iter(requests)
        self._open: list[Request] = []  # never changed in place, since `has_news` may run on another thread

    def fill(self) -> bool:
        """Gives the engine as many of the requests as it can use. Returns whether any is under way."""
        new = list(islice(self._left, _OPEN_REQUESTS - len(self._open)))
        self._open = self._open + new
        for request in new:
            request.sequence.streaming = False
        self._core.add(*(request.sequence for request in new))
        return bool(self._open)

    def has_news(self) -> bool:
        return any(request.has_news() for request in self._open)

    def read(self) -> list[Request]:
        """Takes in the tokens that have come, and returns the requests that have ended."""
        for request in self._open:
            request.read()
        ended = [request for request in self._open if request.has_ended]
        self._core.abandon(*(request.sequence for request in ended if request.sequence.finish_reason is None))
        self._open = [request for request in self._open if not request.has_ended]
        return ended

    def close(self) -> None:
        self._core.abandon(*(request.sequence for request in self._open))


def _calls_in(pieces: list[Piece], *, is_cut: bool) -> Iterator[Call]:
    calls: list[list[str]] = []
    for kind, text in pieces:
        if kind == "call":
            calls.append([text])
        elif kind == "arguments":
            calls[-1].append(text)
    for number, (name, *parts) in enumerate(calls, 1):
        try:
            arguments = from_json("".join(parts))
        except ValueError:
            if is_cut and number == len(calls):
                return
            arguments = "".join(parts)  # valid, but too deep or with too long a number to parse
        yield Call(f"call_{secrets.token_hex(12)}", name, arguments)
