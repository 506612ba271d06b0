"""The routes that only tokenize: the two vendors' counts, and vLLM's and llama.cpp's /tokenize and /detokenize."""

from abc import abstractmethod
from typing import ClassVar

from warpsmith.chat.formats import Chat, Json
from warpsmith.chat.limits import MAX_CHARACTERS
from warpsmith.chat.model import ChatModel
from warpsmith.engine.request import check_tokens
from warpsmith.server.prepare import Preparer
from warpsmith.server.protocols.chat import ChatBody
from warpsmith.server.protocols.fields import Count, Items, Settings
from warpsmith.server.protocols.messages import MessagesBody
from warpsmith.server.protocols.reply import Body
from warpsmith.server.protocols.responses import ResponsesBody
from warpsmith.server.request import HttpError

_COUNTED_TOKENS = 2**18  # or the context, if that is more. Clients count in order to learn that a prompt is too long


class Query(Settings):
    """A request that needs nothing of the engine."""

    @abstractmethod
    def result(self, preparer: Preparer, salt: str) -> Json: ...


class MessagesCount(MessagesBody, Query):
    max_tokens: Count = 1

    def result(self, preparer: Preparer, salt: str) -> Json:
        return {"input_tokens": len(_prompt_of(self, preparer, salt))}


class ResponsesCount(ResponsesBody, Query):
    def result(self, preparer: Preparer, salt: str) -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(_prompt_of(self, preparer, salt))}


class Tokenize(ChatBody, Query):
    aliases: ClassVar[dict[str, str]] = ChatBody.aliases | {"content": "prompt", "add_special": "add_special_tokens"}

    prompt: str | None = None
    add_special_tokens: bool = True

    @classmethod
    def _to_check(cls, fields: Json) -> Json:
        """A prompt stands in for the messages, which `ChatBody` requires."""
        if "prompt" in fields and "messages" in fields:
            raise HttpError(400, "the body should have either a prompt or messages, and not both", param="prompt")
        return super()._to_check(fields | ({"messages": [{"role": "assistant"}]} if "prompt" in fields else {}))

    def result(self, preparer: Preparer, salt: str) -> Json:
        model = preparer.model
        if self.prompt is None:
            tokens = _prompt_of(self, preparer, salt)
        else:
            tokens = model.tokenizer.encode(self.prompt, special=self.add_special_tokens, context=_limit(model))
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}


class Detokenize(Query):
    harmless = ("model",)

    tokens: Items[int]

    def result(self, preparer: Preparer, salt: str) -> Json:
        model = preparer.model
        if len(self.tokens) > _limit(model):
            raise HttpError(400, f"tokens should have at most {_limit(model)} ids", param="tokens")
        tokens = check_tokens("tokens", self.tokens, model.spec.vocabulary, may_be_empty=True)
        if sum(len(model.tokenizer.token_bytes(token, True)) for token in tokens) > MAX_CHARACTERS:
            raise HttpError(400, f"tokens should spell at most {MAX_CHARACTERS:,} bytes", param="tokens")
        text = model.tokenizer.spell(tokens)
        return {"prompt": text, "content": text}


def _limit(model: ChatModel) -> int:
    return max(model.context, _COUNTED_TOKENS)


def _prompt_of(body: Body, preparer: Preparer, salt: str) -> list[int]:
    chat = body.request().prompt
    assert isinstance(chat, Chat)
    return preparer.model.tokenize_chat(preparer.with_defaults(chat), salt, _limit(preparer.model))
