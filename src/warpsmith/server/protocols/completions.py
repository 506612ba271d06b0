"""POST /v1/completions: continue a text."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Json
from warpsmith.server.protocols.choices import HARMLESS, ChoiceReply, StreamOptions
from warpsmith.server.protocols.fields import Alternatives, Count, Items, Stops
from warpsmith.server.protocols.reply import Block, Body, Frames, Reply
from warpsmith.server.request import Request


def _only_prompt(value: object) -> object:
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return value
    if len(value) > 1:
        raise ValueError("it should be one prompt; send several as separate requests, which are batched")
    return value[0]


class CompletionBody(Body):
    harmless = HARMLESS
    neutral: ClassVar[Json] = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "logit_bias": {}}

    prompt: Annotated[str | Items[int], BeforeValidator(_only_prompt)]
    max_tokens: Count = 16
    stop: Stops = Field(default=[])
    logprobs: Alternatives | None = None
    stream_options: StreamOptions = StreamOptions()

    def request(self) -> Request:
        return Request(self.prompt, self.options(self.max_tokens, self.logprobs), self.stop)

    def reply(self, answer: Answer, model_name: str) -> Reply:
        return _CompletionReply(answer, model_name, self.stream_options)


class _CompletionReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    _offset = 0  # characters in the tokens that have been reported

    def whole(self) -> Json:
        return self.complete(self._choice(self.text_of("text"), self.answer.scores or []))

    def grew(self, block: Block, text: str, scores: list[TokenLogprob]) -> Frames:
        yield self.chunk(self._choice(text, scores))

    def last_choice(self) -> Json:
        return self._choice("", self.new_scores())

    def _choice(self, text: str, scores: list[TokenLogprob]) -> Json:
        if self.answer.scores is None:
            return {"text": text, "logprobs": None}
        offsets = []
        for score in scores:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in score.token_bytes)  # the bytes that begin a character
        logprobs = {
            "tokens": [score.text for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [{other.text: other.logprob for other in (*score.top, score)} for score in scores],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}
