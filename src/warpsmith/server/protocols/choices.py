"""What OpenAI's two completion APIs share: a list of choices, whole or in chunks."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field

from warpsmith.chat.answer import Answer
from warpsmith.chat.formats import Json
from warpsmith.server.protocols.fields import Part, Stops
from warpsmith.server.protocols.output import ResponseFormat
from warpsmith.server.protocols.reply import Body, Frames, Reply, frame, new_id, total

_REASONS = {None: None, "end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}


class _StreamOptions(Part):
    include_usage: bool = False


class ChoicesBody(Body):
    neutral: ClassVar[Json] = {**Body.neutral, "best_of": 1}
    aliases: ClassVar[dict[str, str]] = Body.aliases | {"n_predict": "max_tokens"}

    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Stops = Field(default=[])
    response_format: ResponseFormat | None = None
    stream_options: _StreamOptions = _StreamOptions()


class Choices:
    """The replies to one request, which share an envelope and their usage. Each prompt has `n` in a row."""

    def __init__(self, answers: list[Answer], n: int, include_usage: bool) -> None:
        self.id, self.created, self.include_usage = new_id(""), int(time.time()), include_usage
        self.replies: list[ChoiceReply] = []
        self.open = len(answers)
        self._answers, self._n = answers, n

    def usage(self) -> Json:
        firsts = self._answers[:: self._n]
        prompt, written = total(firsts, "prompt_tokens"), total(self._answers, "tokens")
        accepted = total(self._answers, "accepted_tokens")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": total(firsts, "cached_tokens")},
            "completion_tokens_details": {
                "reasoning_tokens": total(self._answers, "reasoning_tokens"),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": total(self._answers, "drafted_tokens") - accepted,
            },
        }


class ChoiceReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model_name: str, choices: Choices) -> None:
        super().__init__(answer, model_name)
        self._choices, self.index = choices, len(choices.replies)
        choices.replies.append(self)

    @abstractmethod
    def whole_choice(self) -> Json: ...

    @abstractmethod
    def last_choice(self) -> Json:
        """The fields of the chunk that has the finish reason."""

    def whole(self) -> Json:
        choices = [reply.numbered(reply.whole_choice(), last=True) for reply in self._choices.replies]
        return self._envelope(self.whole_object, choices) | {"usage": self._choices.usage()}

    def ended(self) -> Frames:
        yield self.chunk(self.last_choice(), last=True)
        self._choices.open -= 1
        if self._choices.open:
            return
        if self._choices.include_usage:
            yield frame(self._envelope(self.chunk_object, []) | {"usage": self._choices.usage()})
        yield "data: [DONE]\n\n"

    def chunk(self, choice: Json, *, last: bool = False) -> str:
        return frame(self._envelope(self.chunk_object, [self.numbered(choice, last=last)]))

    def numbered(self, choice: Json, *, last: bool) -> Json:
        return {"index": self.index, **choice, "finish_reason": _REASONS[self.answer.ending] if last else None}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self._choices.id,
            "object": kind,
            "created": self._choices.created,
            "model": self.model_name,
            "choices": choices,
        }
