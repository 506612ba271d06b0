"""What OpenAI's two completion APIs share: a list of one choice, whole or in chunks."""

from abc import abstractmethod
from typing import ClassVar

from warpsmith.chat.answer import Answer
from warpsmith.chat.formats import Json
from warpsmith.server.protocols.fields import Part
from warpsmith.server.protocols.reply import Frames, Reply, frame

# Bookkeeping, billing and hints for OpenAI's own cache.
HARMLESS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)

_REASONS = {None: None, "end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}


class StreamOptions(Part):
    include_usage: bool = False


class ChoiceReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model_name: str, options: StreamOptions) -> None:
        super().__init__(answer, model_name)
        self._include_usage = options.include_usage

    @abstractmethod
    def last_choice(self) -> Json:
        """The fields of the chunk that has the finish reason."""

    def ended(self) -> Frames:
        yield self.chunk(self.last_choice(), last=True)
        if self._include_usage:
            yield frame(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def chunk(self, choice: Json, *, last: bool = False) -> str:
        choice = {"index": 0, **choice, "finish_reason": _REASONS[self.answer.ending] if last else None}
        return frame(self._envelope(self.chunk_object, [choice]))

    def complete(self, choice: Json) -> Json:
        choice = {"index": 0, **choice, "finish_reason": _REASONS[self.answer.ending]}
        return self._envelope(self.whole_object, [choice]) | {"usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        name = self.id_prefix + self.id
        return {
            "id": name,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.tokens,
            "total_tokens": answer.prompt_tokens + answer.tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": answer.reasoning_tokens,
                "accepted_prediction_tokens": answer.accepted_tokens,
                "rejected_prediction_tokens": answer.drafted_tokens - answer.accepted_tokens,
            },
        }
