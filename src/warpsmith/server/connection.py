"""Deadlines for a connection, which Uvicorn sets only between a response and the next request's first byte."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_SECONDS = 30  # for a request's line and headers
READ_SECONDS = 60  # for a client to go on reading, once the buffers towards it are full
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first

_READ_BYTES = 2**14  # at a time, since a body in one-byte chunks costs microseconds for each


class Idle:
    """The connections that have no request under way. The oldest makes room, so silent ones cannot lock others out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._deadlines: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # oldest first

    def add(self, transport: asyncio.Transport, seconds: float) -> None:
        self.discard(transport)
        self._deadlines[transport] = asyncio.get_running_loop().call_later(seconds, transport.abort)
        if len(self._deadlines) > self._limit:
            oldest = next(iter(self._deadlines))
            self.discard(oldest)
            oldest.abort()

    def discard(self, transport: asyncio.Transport) -> None:
        if deadline := self._deadlines.pop(transport, None):
            deadline.cancel()


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """An HTTP connection with deadlines. It aborts, since closing would wait for the client to read what is left."""

    def __init__(self, idle: Idle, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._idle = idle
        self._buffer = bytearray(_READ_BYTES)
        self._unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle.add(transport, HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.discard(self.transport)
        if self._unread:
            self._unread.cancel()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._idle.discard(self.transport)

    def on_response_complete(self) -> None:
        self._idle.add(self.transport, KEEP_ALIVE_SECONDS + HEAD_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread:
            self._unread.cancel()
