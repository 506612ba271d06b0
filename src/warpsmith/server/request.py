"""The one request that every API is translated to, and the one error."""

from collections.abc import Sequence
from typing import NamedTuple

from warpsmith.chat.formats import Chat, Json
from warpsmith.errors import WarpsmithError


class HttpError(WarpsmithError):
    """Why a request gets no answer. `param` names the field at fault, and `code` is OpenAI's word for the fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class Request(NamedTuple):
    prompt: Chat | str | list[int]
    options: Json  # those of `Engine.add` that the client gave
    stops: Sequence[str] = ()
