"""From tokens to the pieces of an answer: decode, parse, and watch for stop strings."""

import codecs
from collections.abc import Sequence
from typing import Literal, NamedTuple

from warpsmith.chat.formats import Piece
from warpsmith.chat.formats.reader import find_first
from warpsmith.chat.transcript import control_tokens
from warpsmith.server.model import Model, Plan
from warpsmith.server.worker import Token

Ending = Literal["end", "stop_string", "calls", "length"]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Score(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place."""

    token_bytes: bytes
    logprob: float
    top: Sequence["Score"] = ()

    @property
    def text(self) -> str:
        return self.token_bytes.decode("utf-8", "backslashreplace")


class Stops:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""

    def push(self, text: str) -> str:
        text = self._held + text
        at, self.found = find_first(text, self._stops)
        self._held = "" if self.found else text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Answer:
    """Counts only the tokens that it was given, so usage does not depend on how far the engine had run ahead."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model_name, self.prompt_tokens = model.name, len(plan.tokens)
        self.cached_tokens = self.tokens = self.reasoning_tokens = 0
        self.scores: list[Score] | None = None if plan.options.get("logprobs") is None else []
        self.ending: Ending | None = None
        self.stops = Stops(plan.stops)
        self._model, self._plan = model, plan
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._calls = 0
        self._reasoning = False
        self._controls: dict[int, str] = {}
        if plan.reader:
            self._controls = control_tokens(model.tokenizer, plan.reader.markers)
            plan.reader.reserve(self._controls.values())

    def push(self, token: Token) -> list[Piece]:
        """Call it until there is an `ending`."""
        self.tokens += 1
        self.cached_tokens = token.cached_tokens
        last = token.finish_reason is not None
        pieces = self._cut(self._read(token))
        if pieces:
            self._reasoning = pieces[-1].kind == "reasoning"
        self.reasoning_tokens += self._reasoning
        if last and self.ending is None:
            pieces.append(Piece("text", self.stops.flush()))
            self.ending = "length" if token.finish_reason == "length" else "calls" if self._calls else "end"
        return [piece for piece in pieces if piece.text]

    def _read(self, token: Token) -> list[Piece]:
        reader, reason = self._plan.reader, token.finish_reason
        spelling = b"" if reason == "stop" else self._token_bytes(token)
        control = "" if reason == "stop" else self._controls.get(token.id, "")
        text = self._decoder.decode(b"" if control else spelling, bool(reason or control))
        if reader is None:
            return [Piece("text", text)]
        pieces = reader.feed(self._plan.lead, markup=True) if self.tokens == 1 else []
        pieces += reader.feed(text)
        if control:
            pieces += reader.feed(control, markup=True)
        return pieces + reader.finish(cut=reason != "stop") if reason else pieces

    def _token_bytes(self, token: Token) -> bytes:
        if self.scores is not None and token.logprobs is not None:
            logprob, top = token.logprobs
            self.scores.append(self._score(token.id, logprob, [self._score(*other) for other in top]))
        spelling = self._model.token_bytes(token.id, False)
        if self.tokens == 1 and self._plan.fresh and not self._model.tokenizer.decode([token.id]).startswith(" "):
            return spelling.removeprefix(b" ")  # SentencePiece puts one in front of every text
        return spelling

    def _score(self, token: int, logprob: float, top: Sequence[Score] = ()) -> Score:
        return Score(self._model.token_bytes(token, True), logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB, top)

    def _cut(self, pieces: list[Piece]) -> list[Piece]:
        """Stop strings apply to the text alone, so that they cannot break reasoning or a call."""
        kept = []
        for piece in pieces:
            if piece.kind == "text":
                kept.append(Piece("text", self.stops.push(piece.text)))
                if self.stops.found:
                    self.ending = "calls" if self._calls else "stop_string"
                    break
                continue
            kept.append(Piece("text", self.stops.flush()))
            if piece.kind == "call" and self._calls and self._plan.one_call:
                self.ending = "calls"
                break
            self._calls += piece.kind == "call"
            kept.append(piece)
        return kept
