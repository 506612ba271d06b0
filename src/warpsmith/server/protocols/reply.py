"""What the four APIs share: the sampling options, and an answer gathered into blocks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Json, Piece
from warpsmith.server.protocols.errors import openai_error
from warpsmith.server.protocols.fields import Settings
from warpsmith.server.request import HttpError, Request

Frames = Iterable[str]  # server-sent events

to_json = json.JSONEncoder(separators=(",", ":")).encode


def frame(data: Json, name: str | None = None) -> str:
    return f"event: {name}\ndata: {to_json(data)}\n\n" if name else f"data: {to_json(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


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

    def __init__(self, answer: Answer, model_name: str) -> None:
        self.answer, self.model_name = answer, model_name
        self.blocks: list[Block] = []
        self.id, self.created = new_id(""), int(time.time())
        self._scored = 0

    def add(self, pieces: Sequence[Piece], *, stream: bool) -> str:
        """Take in one token's pieces. With `stream`, returns their frames."""
        frames: list[str] = []

        def write(new: Frames) -> None:
            frames.extend(new if stream else ())

        for kind, text in pieces:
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
    def whole(self) -> Json: ...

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
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def reply(self, answer: Answer, model_name: str) -> Reply: ...

    def options(self, max_tokens: int | None, logprobs: int | None = None) -> Json:
        options = {name: getattr(self, name) for name in Body.model_fields.keys() - {"model", "stream"}}
        options |= {"max_tokens": max_tokens, "logprobs": logprobs, "top_k": 0 if self.top_k == -1 else self.top_k}
        return {name: value for name, value in options.items() if value is not None}
