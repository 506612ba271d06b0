"""What the four APIs share: the sampling options, and an answer gathered into blocks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Chat, Json, Output
from warpsmith.engine.request import Options
from warpsmith.engine.sequence import Logprobs
from warpsmith.server.protocols.errors import openai_error
from warpsmith.server.protocols.fields import Items, Settings
from warpsmith.server.protocols.output import ResponseFormat, StructuredOutputs
from warpsmith.server.request import THINKING_SWITCHES, HttpError, Request

MAX_BIASES = 2**14

_ITEMS_AT_ONCE = 256
_NESTING_LISTS = ("choices", "output")  # whose items hold long lists themselves

Frames = Iterable[str]  # server-sent events

to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_parts(value: object, key: str = "") -> Iterator[str]:
    """`to_json` in parts, between which other threads can take the interpreter's lock. `key` is the value's own."""
    if isinstance(value, dict) and value:
        for index, (name, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(name)}:"
            yield from json_parts(item, name)
        yield "}"
    elif isinstance(value, list) and value:
        nests = key in _NESTING_LISTS or (key == "content" and len(value) == 1)
        for at in range(0, len(value), 1 if nests else _ITEMS_AT_ONCE):
            yield "," if at else "["
            yield from json_parts(value[at]) if nests else [to_json(value[at : at + _ITEMS_AT_ONCE])[1:-1]]
        yield "]"
    else:
        yield to_json(value)


def frame(data: Json, name: str | None = None) -> str:
    return f"event: {name}\ndata: {to_json(data)}\n\n" if name else f"data: {to_json(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def total(answers: Iterable[Answer], count: str) -> int:
    """The sum of one of their counts, by its name."""
    return sum(getattr(answer, count) for answer in answers)


def logprobs_of(scores: Sequence[TokenLogprob]) -> list[Json]:
    def entry(score: TokenLogprob) -> Json:
        return {"token": score.text, "logprob": score.logprob, "bytes": list(score.token_bytes)}

    return [entry(score) | {"top_logprobs": [entry(other) for other in score.top]} for score in scores]


@dataclass
class Block:
    """A run of text or of reasoning, or one call."""

    kind: Literal["text", "reasoning", "call"]
    index: int
    name: str = ""  # a call's tool
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)  # for a call, of its arguments
    scores: list[TokenLogprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Reply(ABC):
    """One API's reply. It writes `whole`, and its frames as generators, which run only for a stream."""

    reads_prompt: ClassVar[bool] = False  # whether `read_prompt` must run before the first `push`

    def __init__(self, answer: Answer, model_name: str) -> None:
        self.answer, self.model_name = answer, model_name
        self.blocks: list[Block] = []
        self.id, self.created = new_id(""), int(time.time())
        self._scored = 0

    def read_prompt(self, *, stream: bool) -> str:
        """Takes in what the engine has found of the prompt, and returns its frames. It may be slow."""
        return ""

    def push(self, token: int, logprobs: Logprobs | None, *, stream: bool) -> str:
        """Takes in the answer's next token. With `stream`, returns its frames."""
        frames: list[str] = []

        def write(new: Frames) -> None:
            frames.extend(new if stream else ())

        for kind, text in self.answer.push(token, logprobs):
            if kind == "call" or (kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind)):
                if self.blocks:
                    write(self.closed(self.blocks[-1]))
                self.blocks.append(Block(kind, len(self.blocks), text if kind == "call" else ""))
                write(self.opened(self.blocks[-1]))
            if kind != "call":
                block, scores = self.blocks[-1], self.new_scores()
                block.parts.append(text)
                block.scores += scores
                write(self.grew(block, text, scores))
        if self.answer.ending:
            if self.blocks:
                write(self.closed(self.blocks[-1]))
            write(self.ended())
        return "".join(frames)

    def new_scores(self) -> list[TokenLogprob]:
        """The log-probabilities that no frame has carried yet."""
        scores = (self.answer.scores or [])[self._scored :]
        self._scored += len(scores)
        return scores

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @abstractmethod
    def whole(self) -> Json:
        """The body of the response. Of several replies to one request, any one gives it."""

    def started(self) -> Frames:
        return ()

    def opened(self, block: Block) -> Frames:
        return ()

    @abstractmethod
    def grew(self, block: Block, text: str, scores: list[TokenLogprob]) -> Frames: ...

    def closed(self, block: Block) -> Frames:
        return ()

    @abstractmethod
    def ended(self) -> Frames: ...

    def failed(self, error: HttpError) -> Frames:
        yield frame(openai_error(error))


class Body(Settings):
    """The fields that every API takes here, whether or not its vendor does. The engine checks their ranges."""

    # Bookkeeping, billing, and hints for the vendor's or another server's cache and scheduler.
    harmless: ClassVar[Sequence[str]] = (
        *("metadata", "safety_identifier", "service_tier", "store", "user"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("cache_prompt", "id_slot", "keep_alive", "n_keep", "priority", "request_id"),
        *("return_progress", "timings_per_token"),
    )
    # Samplers that we lack, which front ends send even when they are off.
    neutral: ClassVar[Json] = {
        **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "top_a", "xtc_probability"), 0),
        **dict.fromkeys(("length_penalty", "tfs_z", "typical_p"), 1),
        "include_stop_str_in_output": False,
        "skip_special_tokens": True,
        "use_beam_search": False,
    }
    aliases: ClassVar[dict[str, str]] = {"repeat_penalty": "repetition_penalty"}

    model: str = ""  # any name reaches the one model
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=1024)] | None = None
    logit_bias: Annotated[Json, Field(max_length=MAX_BIASES)] | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def replies(self, answers: list[Answer], model_name: str) -> list[Reply]: ...

    def options(self, max_tokens: int | None, logprobs: int | None = None) -> Json:
        options = {name: getattr(self, name) for name in Body.model_fields.keys() & Options.__annotations__.keys()}
        options |= {"max_tokens": max_tokens, "logprobs": logprobs, "top_k": 0 if self.top_k == -1 else self.top_k}
        if self.logit_bias:
            options["logit_bias"] = {_token_id(key): value for key, value in self.logit_bias.items()}
        return {name: value for name, value in options.items() if value is not None}

    def output(self, asked: ResponseFormat | None) -> Output | None:
        """From the API's own field, or else from `structured_outputs`."""
        output = asked.output() if asked else None
        if output and self.structured_outputs:
            raise HttpError(400, "structured_outputs cannot be used with another format", param="structured_outputs")
        return self.structured_outputs.output() if self.structured_outputs else output


class ConversationBody(Body):
    """The fields that the three APIs with a conversation take here."""

    aliases: ClassVar[dict[str, str]] = Body.aliases | {"thinking_budget_tokens": "thinking_token_budget"}

    chat_template_kwargs: Json = Field(default={})
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] = -1  # which is none

    def completed(self, chat: Chat, asked: ResponseFormat | None) -> Chat:
        """`chat` with what these fields say."""
        switch = {} if self.enable_thinking is None else dict.fromkeys(THINKING_SWITCHES, self.enable_thinking)
        budget = chat.thinking_budget if self.thinking_token_budget < 0 else self.thinking_token_budget
        variables = switch | self.chat_template_kwargs
        return replace(chat, variables=variables, output=self.output(asked), thinking_budget=budget)


def _token_id(key: str) -> int | str:
    """JSON's keys are strings. The engine refuses any that is left one."""
    return int(key) if key.isascii() and key.isdigit() and len(key) < 10 else key
