"""From tokens to the pieces of an answer: detokenize, parse reasoning and calls, and watch for stop strings."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from warpsmith.chat.formats import Piece, Start
from warpsmith.chat.formats.reader import find_first
from warpsmith.checkpoint import Tokenizer
from warpsmith.engine.sequence import Logprobs, Sequence

Ending = Literal["end", "stop_string", "calls", "length"]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenLogprob(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place."""

    token_bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def text(self) -> str:
        return self.token_bytes.decode("utf-8", "backslashreplace")


class StopStrings:
    """A filter that ends a text at its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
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
    """The answer to one request, which turns the tokens of its `sequence` into pieces.

    It counts only the tokens that were pushed, so its usage does not depend on how far the engine has run ahead, and
    it may live on another thread than the engine.
    """

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        *,
        continues: bool,
        stops: tuple[str, ...] = (),
        start: Start | None = None,
        controls: Mapping[int, str] | None = None,
        one_call: bool = False,
    ) -> None:
        """With `start` the text is parsed, and `controls` are the format's markers that are tokens, by id.

        `continues` says that the answer goes on with a text, so that a space at its start is kept.
        """
        self.sequence = sequence
        self.prompt_tokens = sequence.prompt_length
        self.cached_tokens = self.tokens = self.reasoning_tokens = 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.scores: list[TokenLogprob] | None = None if sequence.top_logprobs is None else []
        self.scores_end = False  # whether an end token has a score too
        self.ending: Ending | None = None
        self.stops = StopStrings(stops)
        self.tokenizer, self._text = tokenizer, tokenizer.stream(continues=continues)
        self._start, self._controls, self._one_call = start, controls or {}, one_call
        self._calls = 0
        self._in_reasoning = False
        if start:
            start.reader.reserve(self._controls.values())

    def push(self, token: int, logprobs: Logprobs | None = None) -> list[Piece]:
        """Returns the pieces that the next token settles. Call it until there is an `ending`."""
        self.tokens += 1
        self.cached_tokens = self.sequence.cached_tokens
        self.drafted_tokens, self.accepted_tokens = self.sequence.drafts_among(self.tokens)
        is_end = token in self.sequence.end_tokens
        if is_end and self.sequence.constraints:
            self.sequence.raise_if_failed()
        is_cut = not is_end and self.prompt_tokens + self.tokens >= self.sequence.limit
        if self.scores is not None and logprobs is not None and (self.scores_end or not is_end):
            self.scores.append(self._ranked(token, logprobs))
        pieces = self._apply_stops(self._parse(token, is_end, is_cut))
        if pieces:
            self._in_reasoning = pieces[-1].kind == "reasoning"
        self.reasoning_tokens += self._in_reasoning
        if (is_end or is_cut) and self.ending is None:
            pieces.append(Piece("text", self.stops.flush()))
            self.ending = "length" if is_cut else "calls" if self._calls else "end"
        return [piece for piece in pieces if piece.text]

    def prompt_scores(self) -> list[TokenLogprob]:
        """If they were asked for, once the first token has come. The prompt's own first token counts as certain."""
        if (scores := self.sequence.prompt_scores) is None:
            return []
        return list(map(self._ranked, self.sequence.tokens, [(0.0, []), *scores.read()]))

    def _ranked(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        logprob, top = logprobs
        return self._score(token, logprob, *(self._score(*other) for other in top))

    def _parse(self, token: int, is_end: bool, is_cut: bool) -> list[Piece]:
        control = None if is_end else self._controls.get(token)
        text = "" if is_end or control else self._text.push(token)
        if is_end or is_cut or control:
            text += self._text.flush()
        if self._start is None:
            return [Piece("text", text)]
        reader = self._start.reader
        pieces = reader.feed(self._start.lead, markup=True) if self.tokens == 1 else []
        pieces += reader.feed(text)
        if control:
            pieces += reader.feed(control, markup=True)
        return pieces + reader.finish(cut=is_cut) if is_end or is_cut else pieces

    def _score(self, token: int, logprob: float, *top: TokenLogprob) -> TokenLogprob:
        finite = logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
        return TokenLogprob(self.tokenizer.token_bytes(token, True), finite, top)

    def _apply_stops(self, pieces: list[Piece]) -> list[Piece]:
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
            if piece.kind == "call" and self._calls and self._one_call:
                self.ending = "calls"
                break
            self._calls += piece.kind == "call"
            kept.append(piece)
        return kept
