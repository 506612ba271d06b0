"""One request for an answer, from its body to its last byte."""

import asyncio
import logging
import re
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from warpsmith.chat.answer import Answer
from warpsmith.chat.formats import Json
from warpsmith.engine.sequence import Sequence
from warpsmith.errors import ArgumentError, PromptTooLongError
from warpsmith.server.guard import Guard, read_body
from warpsmith.server.log import NOTE
from warpsmith.server.metrics import DISCONNECTED, Metrics
from warpsmith.server.prepare import Preparer, compiles
from warpsmith.server.protocols.errors import anthropic_error, openai_error
from warpsmith.server.protocols.reply import Body, Reply, json_parts, to_json, total
from warpsmith.server.protocols.tokens import Query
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
_COMPILERS = 2  # apart from those, so that a slow grammar delays no request that has none
_GRAMMARS_AT_ONCE = 16  # of one request's choices. Every step waits for their masks, and one can take 20 ms
_QUOTATION = re.compile(r"""(: |(?<!\w)['"{[]).*""", re.DOTALL)  # the part of a message that may be the client's text
_WRITE_BYTES = 2**16  # at a time, so that a client which reads slowly is seen to read

_Prepared = tuple[list[Reply], bool]  # and whether to stream them

_log = logging.getLogger(__name__)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(http: Request, error: HttpError) -> Response:
    http.scope[NOTE] = error.reason
    anthropic = http.scope["path"].startswith("/v1/messages") or "anthropic-version" in http.headers
    return json_response(anthropic_error(error) if anthropic else openai_error(error), error.status)


class AppState:
    """What all requests share."""

    def __init__(self, name: str, preparer: Preparer, worker: Worker, guard: Guard, max_requests: int) -> None:
        self.name, self.preparer, self.model = name, preparer, preparer.model
        self.worker, self.guard, self.max_requests = worker, guard, max_requests
        self.metrics = Metrics(worker)
        self.preparers = ThreadPoolExecutor(_PREPARERS, "prepare")  # which parse, render and tokenize
        self.compilers = ThreadPoolExecutor(_COMPILERS, "compile")  # which do the last two for a constrained request
        self.open = 0  # requests under way; only the event loop counts them


class RequestHandler(Response):
    """Answers one request. It is an ASGI response, so that it can stop as soon as the client leaves."""

    def __init__(self, state: AppState, form: type[Body | Query], http: Request) -> None:
        super().__init__()
        self._state, self._form, self._http = state, form, http
        self._status = DISCONNECTED  # until it is known to be anything else
        self._start = time.perf_counter()
        self._replies: dict[Sequence, Reply] = {}  # of the choices that are still open
        self._clocks: dict[Sequence, float] = {}  # when the latest token of each came
        self._unstarted: Iterator[Sequence] = iter(())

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

    async def _answer(self, raw: bytes, caller: int, send: Send) -> None:
        state = self._state
        prepared = await asyncio.wrap_future(state.preparers.submit(self._parse, raw, caller))
        del raw
        at_once = _GRAMMARS_AT_ONCE if callable(prepared) else None
        if callable(prepared):
            prepared = await asyncio.wrap_future(state.compilers.submit(prepared))
        if isinstance(prepared, dict):
            self._status = 200
            return await _respond(to_json(prepared).encode(), send)
        replies, stream = prepared
        self._replies = {reply.answer.sequence: reply for reply in replies}
        job, answers = Job(list(self._replies)), [reply.answer for reply in replies]
        self._unstarted = iter(job.sequences)
        state.worker.submit(job, *islice(self._unstarted, at_once))
        try:
            await (self._stream if stream else self._whole)(replies, job, send)
        finally:
            state.worker.cancel(*job.sequences)
            for answer in answers:
                state.metrics.count(answer)
            self._http.scope.setdefault(NOTE, _summary(answers))

    def _parse(self, raw: bytes, caller: int) -> Json | _Prepared | Callable[[], _Prepared]:
        """A query's result, or the empty replies, or the work that makes them if it is for a compiler's thread."""
        state, body = self._state, self._form.parse(raw)
        salt = f"{caller}:{getattr(body, 'cache_salt', None) or ''}"
        if isinstance(body, Query):
            return body.result(state.preparer, salt)
        request = body.request()

        def prepare() -> _Prepared:
            return body.replies(state.preparer.answers(request, salt), state.name), body.stream

        return prepare if compiles(request) else prepare()

    async def _whole(self, replies: list[Reply], job: Job, send: Send) -> None:
        while self._replies:
            await self._advance(job, stream=False)
        first = replies[0]
        if first.answer.scores is None:
            text = to_json(first.whole())
        else:  # log-probabilities can take seconds to write
            text = await asyncio.to_thread(lambda: "".join(json_parts(first.whole())))
        await _respond(text.encode(), send)

    async def _stream(self, replies: list[Reply], job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await _write(send, "".join(frame for reply in replies for frame in reply.started()).encode())
            while self._replies:
                await _write(send, (await self._advance(job, stream=True)).encode())
        except Exception as error:  # too late for a status
            failure = self._failure(error)
            self._http.scope[NOTE] = f"failed with {failure.status} in its stream: {failure.reason}"
            await _write(send, "".join(replies[0].failed(failure)).encode())
        await send(_END)

    async def _advance(self, job: Job, *, stream: bool) -> str:
        """Waits for tokens, adds them to their replies, and returns their frames."""
        metrics, frames = self._state.metrics, ""
        for sequence, token, logprobs in await job.tokens():
            if (reply := self._replies.get(sequence)) is None:
                continue  # after a stop string the engine goes on for a little
            now, before = time.perf_counter(), self._clocks.get(sequence)
            self._clocks[sequence] = now
            (metrics.between_tokens if before else metrics.first_token).observe(now - (before or self._start))
            if reply.reads_prompt and not before:
                frames += await asyncio.to_thread(reply.read_prompt, stream=stream)
            frames += reply.push(token, logprobs, stream=stream)
            if reply.answer.ending:
                self._state.worker.cancel(sequence)
                del self._replies[sequence]
                if following := next(self._unstarted, None):
                    self._state.worker.submit(job, following)
        if not self._replies:
            self._status = 200
        return frames

    def _failure(self, error: Exception) -> HttpError:
        if isinstance(error, PromptTooLongError):
            error = HttpError(400, str(error), code="context_length_exceeded")
        elif isinstance(error, ArgumentError):
            param = error.param if error.param in self._form.model_fields else None
            error = HttpError(400, str(error), param=param, reason=_QUOTATION.sub(" ...", str(error)))
        elif not isinstance(error, HttpError):
            _log.error("A request failed.", exc_info=error)
            error = HttpError(500, "the server failed on this request; its log says why")
        self._status = error.status
        return error


def _summary(answers: list[Answer]) -> str:
    prompt, cached, written = (total(answers, count) for count in ("prompt_tokens", "cached_tokens", "tokens"))
    endings = dict.fromkeys(answer.ending or "the client left" for answer in answers)
    return f"{prompt} prompt tokens ({cached} cached), {written} generated, {', '.join(endings)}"


async def _respond(body: bytes, send: Send) -> None:
    headers = Response(body, media_type="application/json").raw_headers
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _write(send, body)
    await send(_END)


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
