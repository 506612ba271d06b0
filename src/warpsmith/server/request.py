"""The one request that every API is translated to, and the one error."""

from collections.abc import Sequence
from typing import NamedTuple

from warpsmith.chat.formats import Chat, Json, Output
from warpsmith.errors import WarpsmithError

MAX_CHOICES = 512  # of one request: its prompts times n
THINKING_SWITCHES = ("enable_thinking", "thinking")  # variables of templates; the second is DeepSeek's


class HttpError(WarpsmithError):
    """Why a request gets no answer. `param` names the field at fault, and `code` is OpenAI's word for the fault.

    `reason` is for the log. It must be given if the message quotes the client's text.
    """

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, reason: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.reason = status, param, code, reason or message


class Texts(NamedTuple):
    """Prompts to continue, with no template."""

    prompts: Sequence[str | list[int]]
    output: Output | None = None
    suffix: str = ""  # what comes after the answer


class Request(NamedTuple):
    prompt: Chat | Texts
    options: Json  # those of `Engine.add` that the client gave
    stops: Sequence[str] = ()
    n: int = 1  # answers to each prompt
