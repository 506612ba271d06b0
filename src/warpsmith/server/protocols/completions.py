"""POST /v1/completions: continue texts."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Json
from warpsmith.engine.sequence import Logprobs
from warpsmith.server.protocols.choices import ChoiceReply, Choices, ChoicesBody
from warpsmith.server.protocols.fields import Alternatives, Items
from warpsmith.server.protocols.reply import Block, Frames, Reply
from warpsmith.server.request import MAX_CHOICES, HttpError, Request, Texts

_MAX_ECHOED_SCORES = 2**19  # each takes some hundred bytes until the reply is written


def _as_prompts(value: object) -> object:
    return value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]


class CompletionBody(ChoicesBody):
    prompt: Annotated[Items[str | Items[int]], Field(max_length=MAX_CHOICES), BeforeValidator(_as_prompts)]
    max_tokens: Annotated[int, Field(ge=-1)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    def request(self) -> Request:
        if self.max_tokens == 0 and not self.echo:
            raise HttpError(400, "max_tokens is 0; it should be at least 1, unless echo is true", param="max_tokens")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise HttpError(400, f"n times the number of prompts should be at most {MAX_CHOICES}", param="n")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise HttpError(400, "suffix needs prompts that are text, and echo to be false", param="suffix")
        options = self.options(self.max_tokens or 1, self.logprobs)
        if self.max_tokens == -1:
            del options["max_tokens"]
        if self.echo:
            options["prompt_logprobs"] = self.logprobs
        return Request(Texts(self.prompt, self.output(self.response_format), self.suffix), options, self.stop, self.n)

    def replies(self, answers: list[Answer], model_name: str) -> list[Reply]:
        choices = Choices(answers, self.n, self.stream_options.include_usage)
        if not self.echo:
            return [_CompletionReply(answer, model_name, choices) for answer in answers]
        scores = 0 if self.logprobs is None else sum(answer.prompt_tokens for answer in answers) * (1 + self.logprobs)
        if scores > _MAX_ECHOED_SCORES:
            message = f"echo would give {scores:,} log-probabilities; it should give at most {_MAX_ECHOED_SCORES:,}"
            raise HttpError(400, message, param="echo")
        prompts = (prompt for prompt in self.prompt for _ in range(self.n))
        return [
            _EchoReply(answer, model_name, choices, prompt, answers_too=self.max_tokens != 0)
            for answer, prompt in zip(answers, prompts, strict=True)
        ]


class _CompletionReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    _offset = 0  # characters in the tokens that have been reported

    def whole_choice(self) -> Json:
        return self._choice(self.text_of("text"), self.answer.scores or [])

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


class _EchoReply(_CompletionReply):
    """A choice that begins with its prompt. Its scores include an end token's, since harnesses drop the last score."""

    reads_prompt = True

    def __init__(
        self, answer: Answer, model_name: str, choices: Choices, prompt: str | list[int], *, answers_too: bool
    ) -> None:
        super().__init__(answer, model_name, choices)
        self._text = prompt if isinstance(prompt, str) else answer.tokenizer.spell(prompt)
        self._answers_too = answers_too
        self._echo: Json = {}
        answer.scores_end = True

    def read_prompt(self, *, stream: bool) -> str:
        self._echo = self._choice(self._text, self.answer.prompt_scores())
        if logprobs := self._echo["logprobs"]:
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None  # nothing comes before it
        return self.chunk(self._echo) if stream else ""

    def push(self, token: int, logprobs: Logprobs | None, *, stream: bool) -> str:
        if self._answers_too:
            return super().push(token, logprobs, stream=stream)
        self.answer.ending = "length"
        return "".join(self.ended()) if stream else ""

    def whole_choice(self) -> Json:
        echo, rest = self._echo, super().whole_choice()
        logprobs = echo["logprobs"] and {key: each + rest["logprobs"][key] for key, each in echo["logprobs"].items()}
        return {"text": echo["text"] + rest["text"], "logprobs": logprobs}
