"""What Python's callers get back: `Completion`, and the think tags that set its reasoning apart."""

import json
import reprlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from warpsmith.chat.formats import Call, Json, Piece
from warpsmith.chat.quirks import THINK_CLOSE, THINK_OPEN
from warpsmith.engine.sequence import FinishReason, Logprobs, Sequence
from warpsmith.errors import WarpsmithError

Reason = FinishReason | Literal["tool_calls"]
SchemaLike = Json | type[BaseModel]

# The fields of a `Sequence` that a completion reads. The others belong to a running engine, and are not pickled.
_PICKLED = (
    "tokens",
    "prompt_length",
    "limit",
    "end_tokens",
    "sampling",
    "top_logprobs",
    "logprobs",
    "reused",
    "draft_counts",
)


class Outcome(NamedTuple):
    """An answer that has been read to its end. The engine may have run past that, as after a stop string."""

    text: str
    calls: list[Call]
    tokens: int
    finish_reason: Reason | None
    whole_text: str | None = None  # without the reasoning, if the model itself ended it and made no call


class Completion:
    """The answer to one prompt. One from `Engine.add` grows with `Engine.step` until it has a `finish_reason`.

    If that is "error", reading its tokens, text or log-probabilities raises the error.
    """

    def __init__(
        self, sequence: Sequence, decode: Callable[[list[int]], str] | None = None, schema: SchemaLike | None = None
    ) -> None:
        self.sequence = sequence
        self.withheld = 0  # the last tokens of `sequence`, which `Engine.step` has yet to hand out
        self._decode, self._schema = decode, schema
        self._outcome: Outcome | None = None
        self._failure: WarpsmithError | None = None  # this and the next are set in a pickled copy
        self._prompt_logprobs: list[Logprobs] | None = None

    def settle(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, with the end token if one came."""
        self._raise_if_failed()
        return self.sequence.answer[: self._outcome.tokens if self._outcome else -self.withheld or None]

    @property
    def text(self) -> str:
        """The new text, without the end token or a stop string. It is empty if the checkpoint has no tokenizer."""
        self._raise_if_failed()
        if self._outcome:
            return self._outcome.text
        return self._decode(self.token_ids[: -1 if self.finish_reason == "stop" else None]) if self._decode else ""

    @property
    def tool_calls(self) -> list[Call]:
        """Each has an `id`, a `name` and its `arguments` as a dict. A call that was cut short is left out."""
        self._raise_if_failed()
        return self._outcome.calls if self._outcome else []

    @property
    def parsed(self) -> Any:
        """The value of an answer to `schema`: an instance, if that is a Pydantic model. None if it was cut short."""
        self._raise_if_failed()
        if self._schema is None or (text := self._outcome and self._outcome.whole_text) is None:
            return None
        return self._schema.model_validate_json(text) if isinstance(self._schema, type) else json.loads(text)

    @property
    def message(self) -> Json:
        """The answer as the assistant's turn, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})

    @property
    def finish_reason(self) -> Reason | None:
        """Why it ended: an end token or a stop string ("stop"), "tool_calls", "length", "abort" or "error"."""
        if self._outcome:
            return self._outcome.finish_reason
        return None if self.withheld else self.sequence.finish_reason

    @property
    def logprobs(self) -> list[Logprobs] | None:
        """If they were asked for, each new token's log-probability and a list of (token id, log-probability)."""
        count = len(self.token_ids)
        return None if self.sequence.top_logprobs is None else self.sequence.logprobs[:count]

    @property
    def prompt_logprobs(self) -> list[Logprobs] | None:
        """The same for each token of the prompt but the first, once the answer has begun."""
        scores = self.sequence.prompt_scores
        return scores.read() if self.token_ids and scores else self._prompt_logprobs

    @property
    def prompt_tokens(self) -> int:
        return self.sequence.prompt_length

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the cache, in whole pages."""
        return self.sequence.cached_tokens

    @property
    def drafted_tokens(self) -> int:
        """How many drafts were verified for it."""
        return self.sequence.drafts_among(len(self.token_ids))[0]

    @property
    def accepted_tokens(self) -> int:
        """How many of those were right, and so saved a step each."""
        return self.sequence.drafts_among(len(self.token_ids))[1]

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds what the answer is now, and neither the tokenizer nor anything else of the engine."""
        state = vars(self) | {"_decode": None}
        state["sequence"] = Sequence(**{name: getattr(self.sequence, name) for name in _PICKLED})
        try:
            outcome = self._outcome or Outcome(self.text, [], len(self.token_ids), self.finish_reason)
        except WarpsmithError as error:
            return state | {"_outcome": Outcome("", [], 0, "error"), "_failure": error}
        return state | {"_outcome": outcome, "_prompt_logprobs": self.prompt_logprobs}

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure
        self.sequence.raise_if_failed()

    def __repr__(self) -> str:
        if self.finish_reason == "error":
            return "Completion(finish_reason='error')"
        ids, calls = reprlib.repr(self.token_ids), f", tool_calls={self.tool_calls}" if self.tool_calls else ""
        return f"Completion(text={self.text!r}{calls}, token_ids={ids}, finish_reason={self.finish_reason!r})"


class ThinkTags:
    """Writes an answer's text and reasoning as one text, with the reasoning between think tags."""

    def __init__(self) -> None:
        self._in_text = True

    def write(self, piece: Piece) -> str:
        was_in_text, self._in_text = self._in_text, piece.kind != "reasoning"
        tag = "" if self._in_text == was_in_text else THINK_CLOSE if self._in_text else THINK_OPEN
        return tag + piece.text if piece.kind in ("text", "reasoning") else tag
