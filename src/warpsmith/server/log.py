"""A line in the log for each request. It has counts and reasons, and none of the client's or the model's text."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpsmith.server.metrics import DISCONNECTED

NOTE = "warpsmith.note"  # the key in a request's scope for the rest of its line

_POLLED = ("/health", "/metrics")  # these get a line only if they fail

_log = logging.getLogger(__name__)


class RequestLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), DISCONNECTED

        def noting(message: Message) -> object:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await self._app(scope, receive, noting)  # type: ignore[arg-type]
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                line = f"{scope['method']:.10} {scope['path']:.100} {status} {time.perf_counter() - start:.2f} s"
                line += f": {scope[NOTE]:.400}" if NOTE in scope else ""
                _log.info("%s", line if line.isprintable() else ascii(line)[1:-1])
