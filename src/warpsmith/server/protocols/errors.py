"""An error, in the shape that each vendor's clients read."""

from warpsmith.chat.formats import Json
from warpsmith.server.request import HttpError

THREAD_NOT_FOUND = "thread_not_found"  # on which Anthropic's client sends the whole conversation instead

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


def openai_error(error: HttpError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: HttpError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code == THREAD_NOT_FOUND else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}
