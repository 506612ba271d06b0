"""One request for an answer, from its body to its last byte."""

import asyncio
import logging
import time
import traceback
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from warpsmith.chat import Engine
from warpsmith.chat.formats import Chat, Json
from warpsmith.engine.request import Options
from warpsmith.errors import ArgumentError, PromptTooLongError
from warpsmith.server.guard import Guard, read_body
from warpsmith.server.metrics import DISCONNECTED, Metrics
from warpsmith.server.protocols.errors import anthropic_error, openai_error
from warpsmith.server.protocols.reply import Body, Reply, to_json
from warpsmith.server.request import HttpError
from warpsmith.server.worker import Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_END = {"type": "http.response.body"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
_PREPARERS = 2  # each may take 100 MB, and competes with the streams for the interpreter's lock
_WRITE_BYTES = 2**16  # at a time, so that a client which reads slowly is seen to read

_log = logging.getLogger(__name__)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(http: Request, error: HttpError) -> Response:
    anthropic = http.scope["path"].startswith("/v1/messages") or "anthropic-version" in http.headers
    return json_response(anthropic_error(error) if anthropic else openai_error(error), error.status)


class AppState:
    """What all requests share."""

    def __init__(self, name: str, engine: Engine, worker: Worker, guard: Guard, max_requests: int) -> None:
        self.name, self.model = name, engine.chat_model
        self.defaults: Json = {"max_tokens": None, "temperature": 1.0, **engine.checkpoint_sampling}
        self.worker, self.guard, self.max_requests = worker, guard, max_requests
        self.metrics = Metrics(worker)
        self.preparers = ThreadPoolExecutor(_PREPARERS, "prepare")  # which parse, render and tokenize
        self.open = 0  # requests under way; only the event loop counts them


class RequestHandler(Response):
    """Answers one request. It is an ASGI response, so that it can stop as soon as the client leaves."""

    def __init__(self, state: AppState, form: type[Body], http: Request) -> None:
        super().__init__()
        self._state, self._form, self._http = state, form, http
        self._status = DISCONNECTED  # until it is known to be anything else
        self._clock = time.perf_counter()  # when the request, and then its latest token, came

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._admit(self._state.guard.identify(self._http), send)
        except Exception as error:
            response = error_response(self._http, self._failure(error))
            traceback.clear_frames(error.__traceback__)  # or a cycle keeps the parsed body until a collection
            await response(scope, receive, send)
        finally:
            self._state.metrics.requests.labels(scope["path"], self._status).inc()

    async def _admit(self, caller: int, send: Send) -> None:
        """Counts the request before its body is read, so that the limit also bounds the memory of uploads."""
        state = self._state
        if state.open >= state.max_requests:
            message = f"the server has {state.open} requests already, which is its limit; try again shortly"
            raise HttpError(429, message, code="rate_limit_exceeded")
        state.open += 1
        try:
            await _while_connected(self._answer(await read_body(self._http), caller, send), self._http.receive)
        finally:
            state.open -= 1

    def _prepare(self, raw: bytes, caller: int) -> tuple[Reply, bool]:
        """Returns the empty reply and whether to stream it. Nothing else of the body is kept."""
        state, body = self._state, self._form.parse(raw)
        prompt, given, stops = body.request()
        options = cast(Options, state.defaults | given | {"cache_salt": f"{caller}:{body.cache_salt or ''}"})
        if isinstance(prompt, Chat):
            answer = state.model.prepare_chat(prompt, options, stops)
        else:
            answer = state.model.prepare_text(prompt, options, stops)
        return body.reply(answer, state.name), body.stream

    async def _answer(self, raw: bytes, caller: int, send: Send) -> None:
        state = self._state
        reply, stream = await asyncio.wrap_future(state.preparers.submit(self._prepare, raw, caller))
        del raw
        job = Job(reply.answer.sequence)
        state.worker.submit(job)
        try:
            await (self._stream if stream else self._whole)(reply, job, send)
        finally:
            state.worker.cancel(job)
            state.metrics.count(reply.answer)

    async def _whole(self, reply: Reply, job: Job, send: Send) -> None:
        while reply.answer.ending is None:
            await self._advance(reply, job, stream=False)
        response = json_response(reply.whole())
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await _write(send, bytes(response.body))
        await send(_END)

    async def _stream(self, reply: Reply, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await _write(send, "".join(reply.started()).encode())
            while reply.answer.ending is None:
                await _write(send, (await self._advance(reply, job, stream=True)).encode())
        except Exception as error:  # too late for a status
            await _write(send, "".join(reply.failed(self._failure(error))).encode())
        await send(_END)

    async def _advance(self, reply: Reply, job: Job, *, stream: bool) -> str:
        """Wait for tokens, add them to the reply, and return their frames."""
        answer, metrics, frames = reply.answer, self._state.metrics, ""
        for token, logprobs in await job.tokens():
            before, self._clock = self._clock, time.perf_counter()
            (metrics.between_tokens if answer.tokens else metrics.first_token).observe(self._clock - before)
            frames += reply.add(answer.push(token, logprobs), stream=stream)
            if answer.ending:
                self._state.worker.cancel(job)  # after a stop string the engine is still going
                self._status = 200
                break
        return frames

    def _failure(self, error: Exception) -> HttpError:
        if isinstance(error, PromptTooLongError):
            error = HttpError(400, str(error), code="context_length_exceeded")
        elif isinstance(error, ArgumentError):
            error = HttpError(400, str(error), param=error.param if error.param in self._form.model_fields else None)
        elif not isinstance(error, HttpError):
            _log.error("A request failed.", exc_info=error)
            error = HttpError(500, "the server failed on this request; its log says why")
        self._status = error.status
        return error


async def _write(send: Send, data: bytes) -> None:
    for start in range(0, len(data), _WRITE_BYTES):
        await send({"type": "http.response.body", "body": data[start : start + _WRITE_BYTES], "more_body": True})


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `work` until the client leaves, which is the only message left to receive after the body."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    gone.add_done_callback(lambda _: task.cancel())
    try:
        await asyncio.wait([task])
    finally:
        gone.cancel()
    if not task.cancelled():
        task.result()
