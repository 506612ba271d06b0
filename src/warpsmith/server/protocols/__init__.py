"""The four APIs. Each is a body, which becomes a `Request`, and a reply, which is written from an answer's pieces."""

from warpsmith.server.protocols.chat import ChatBody
from warpsmith.server.protocols.completions import CompletionBody
from warpsmith.server.protocols.messages import MessagesBody
from warpsmith.server.protocols.reply import Body
from warpsmith.server.protocols.responses import ResponsesBody
from warpsmith.server.protocols.tokens import Detokenize, MessagesCount, Query, ResponsesCount, Tokenize

ROUTES: dict[str, type[Body | Query]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": MessagesCount,
    "/v1/responses/input_tokens": ResponsesCount,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
