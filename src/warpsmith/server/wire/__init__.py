"""The four APIs. Each is a body, which becomes a `Request`, and a reply, which is written from an answer's pieces."""

from warpsmith.server.wire.chat import ChatBody
from warpsmith.server.wire.completions import CompletionBody
from warpsmith.server.wire.messages import MessagesBody
from warpsmith.server.wire.reply import Body
from warpsmith.server.wire.responses import ResponsesBody

ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
