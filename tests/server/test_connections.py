"""Clients that are silent, send slowly or never read."""

import time
from contextlib import ExitStack, suppress

import pytest

from tests.chat.helpers import scripted
from tests.server.helpers import BODIES, connect, held, load, opened, serving, wait_for

CHAT, COMPLETIONS, RESPONSES, _ = BODIES


@pytest.fixture
def impatient(monkeypatch):
    for name in ("HEAD", "READ", "KEEP_ALIVE"):
        monkeypatch.setattr(f"warpsmith.server.connection.{name}_SECONDS", 0.3)


def is_closed(connection):
    connection.setblocking(False)
    try:
        while connection.recv(2**16):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


@pytest.mark.parametrize(
    ("start", "drip"),
    [
        (b"", b""),
        (b"GET /health HTTP/1.1\r\nHost: ", b"a"),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /", b"a"),
        (b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n", b"a"),
    ],
    ids=["silent", "headers", "second_request", "refused_body"],
)
def test_a_connection_with_no_request_is_closed(server, impatient, start, drip):
    def closes():
        with suppress(ConnectionError):
            connection.send(drip)
        return is_closed(connection)

    with connect(server) as connection:
        connection.sendall(start)
        wait_for(closes, 10)


def test_a_slow_answer_outlasts_the_deadlines(server, impatient):
    with held(server.engine):
        connection = opened(server, COMPLETIONS, BODIES[COMPLETIONS] | {"ignore_eos": True})
        time.sleep(0.8)
    with connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_the_oldest_silent_connections_make_room(folder, monkeypatch):
    monkeypatch.setattr("warpsmith.server.service._SPARE_CONNECTIONS", 2)
    with serving(load(folder), max_requests=1) as server, ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(6)]
        assert server.chat(max_tokens=1).choices
        assert list(map(is_closed, silent)) == [True] * 4 + [False] * 2


def test_an_upload_holds_a_place_and_the_next_is_refused_unread(folder):
    with serving(load(folder), max_requests=1) as server:
        with opened(server, CHAT, {}, length=99):
            server.http.get("/health")  # by its answer, the upload has been seen
            with opened(server, CHAT, {}, length=99) as second:
                assert second.recv(100).startswith(b"HTTP/1.1 429")
        wait_for(lambda: server.http.post(CHAT, json=BODIES[CHAT]).is_success)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_gives_up_its_place(folder, impatient, stream):
    tools = [{"type": "function", "name": "f", "description": "é" * 1_300_000}]  # which the reply repeats
    body = BODIES[RESPONSES] | {"tools": tools, "tool_choice": "none", "stream": stream}
    with (
        serving(scripted(folder), max_requests=1) as server,
        opened(server, RESPONSES, body) as connection,
    ):
        wait_for(lambda: server.metric("requests_total"), 20)
        assert server.chat().choices
        wait_for(lambda: is_closed(connection), 10)
