"""One request for an answer, from its body to its last byte."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from warpsmith.dialects import Json
from warpsmith.errors import ArgumentError
from warpsmith.server.answer import Answer
from warpsmith.server.guard import check_caller, read_body
from warpsmith.server.metrics import DISCONNECTED, Metrics
from warpsmith.server.model import Model, Plan
from warpsmith.server.request import HttpError
from warpsmith.server.wire.errors import anthropic_error, openai_error
from warpsmith.server.wire.reply import Body, Reply, to_json
from warpsmith.server.worker import Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}

_log = logging.getLogger(__name__)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(http: Request, error: HttpError) -> Response:
    anthropic = http.scope["path"].startswith("/v1/messages") or "anthropic-version" in http.headers
    return json_response(anthropic_error(error) if anthropic else openai_error(error), error.status)


class Desk:
    """What all exchanges share. Only the event loop counts `open`."""

    def __init__(self, model: Model, worker: Worker, api_key: str | None, most_requests: int) -> None:
        self.model, self.worker, self.api_key, self.most_requests = model, worker, api_key, most_requests
        self.metrics = Metrics(worker)
        self.open = 0


class Exchange(Response):
    """A response that does its own work, so that it can drop it the moment that the client leaves, streamed or not."""

    def __init__(self, desk: Desk, form: type[Body], http: Request) -> None:
        super().__init__()
        self._desk, self._form, self._http = desk, form, http
        self._status = DISCONNECTED  # until it is known to be anything else
        self._clock = time.perf_counter()  # when the request, and then its latest token, came

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_caller(self._http, self._desk.api_key)
            await self._admit(await read_body(self._http), send)
        except Exception as error:
            await error_response(self._http, self._failure(error))(scope, receive, send)
        finally:
            self._desk.metrics.requests.labels(scope["path"], self._status).inc()

    async def _admit(self, raw: bytes, send: Send) -> None:
        desk = self._desk
        if desk.open >= desk.most_requests:
            message = f"the server has {desk.open} requests already, which is its limit; try again shortly"
            raise HttpError(429, message, code="rate_limit_exceeded")
        desk.open += 1
        try:
            body, plan = await asyncio.to_thread(self._prepare, raw)
            await _while_connected(self._answer(body, plan, send), self._http.receive)
        finally:
            desk.open -= 1

    def _prepare(self, raw: bytes) -> tuple[Body, Plan]:
        body = self._form.parse(raw)
        return body, self._desk.model.plan(body.request())

    async def _answer(self, body: Body, plan: Plan, send: Send) -> None:
        reply = body.reply(Answer(self._desk.model, plan))
        job = Job(plan.tokens, plan.options)
        self._desk.worker.submit(job)
        try:
            await (self._stream if body.stream else self._whole)(reply, job, send)
        finally:
            self._desk.worker.cancel(job)
            self._desk.metrics.count(reply.answer)

    async def _whole(self, reply: Reply, job: Job, send: Send) -> None:
        while reply.answer.ending is None:
            await self._advance(reply, job, stream=False)
        await json_response(reply.whole())(self._http.scope, self._http.receive, send)

    async def _stream(self, reply: Reply, job: Job, send: Send) -> None:
        async def write(frames: str, *, more: bool = True) -> None:
            if frames or not more:
                await send({"type": "http.response.body", "body": frames.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write("".join(reply.started()))
            while reply.answer.ending is None:
                await write(await self._advance(reply, job, stream=True))
        except Exception as error:  # too late for a status
            await write("".join(reply.failed(self._failure(error))))
        await write("", more=False)

    async def _advance(self, reply: Reply, job: Job, *, stream: bool) -> str:
        """Wait for tokens, add them to the reply, and return their frames."""
        answer, metrics, frames = reply.answer, self._desk.metrics, ""
        for token in await job.tokens():
            before, self._clock = self._clock, time.perf_counter()
            (metrics.between_tokens if answer.tokens else metrics.first_token).observe(self._clock - before)
            frames += reply.add(answer.push(token), stream=stream)
            if answer.ending:
                self._desk.worker.cancel(job)  # after a stop string the engine is still going
                self._status = 200
                break
        return frames

    def _failure(self, error: Exception) -> HttpError:
        if isinstance(error, ArgumentError):
            subject = str(error).partition(" ")[0]  # the engine's messages begin with the argument
            error = HttpError(400, str(error), param=subject if subject in self._form.model_fields else None)
        elif not isinstance(error, HttpError):
            _log.error("A request failed.", exc_info=error)
            error = HttpError(500, "the server failed on this request; its log says why")
        self._status = error.status
        return error


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body has been read, the only message left to receive is that the client has gone."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    gone.add_done_callback(lambda _: task.cancel())
    try:
        await asyncio.wait([task])
    finally:
        gone.cancel()
    if not task.cancelled():
        task.result()
