"""What a body within the size limit can cost."""

import functools
import gc
import itertools
import json
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.chat.helpers import scripted
from tests.checkpoints import CHAT_TEMPLATE, write_checkpoint
from tests.server.helpers import BODIES, HELLO, command, connect, serving, wait_for
from warpsmith.server.guard import BODY_BYTES
from warpsmith.server.protocols import parser
from warpsmith.server.protocols.parser import MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES, Parser
from warpsmith.server.request import HttpError

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
TEMPLATE = "{# <tool_call> #}{{ tools | default([]) | tojson(indent=4) }}" + CHAT_TEMPLATE
ROOM = BODY_BYTES - 1000


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model that takes tools, with a token for each byte and a context of 262,144."""
    folder = write_checkpoint(tmp_path_factory.mktemp("roomy"), "llama", max_position_embeddings=2**18)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def random_value(draw, depth=0):
    """A value, with how many strings and containers it has."""
    text = "".join(draw.choices('\\"{[,é', k=draw.randrange(5)))
    kind = draw.choice(["text", "number", "list", "object"][: 4 if depth < 4 else 2])
    if kind in ("text", "number"):
        return (text, 1, 0) if kind == "text" else (5, 0, 0)
    values, strings, containers = zip(*(random_value(draw, depth + 1) for _ in range(3)), strict=True)
    if kind == "list":
        return list(values), sum(strings), sum(containers) + 1
    return {f"{index}{text}": value for index, value in enumerate(values)}, sum(strings) + 3, sum(containers) + 1


@pytest.mark.parametrize("limit", ["MAX_STRINGS", "MAX_CONTAINERS"])
def test_counts_are_exact_whatever_the_strings_hold(monkeypatch, limit):
    for seed in range(200):
        value, strings, containers = random_value(random.Random(seed))
        text, count = json.dumps(value).encode(), strings if limit == "MAX_STRINGS" else containers
        monkeypatch.setattr(parser, limit, count)
        assert Parser().body(text) == value
        monkeypatch.setattr(parser, limit, count - 1)
        with pytest.raises(HttpError, match="at most"):
            Parser().body(text)


def calling(route, arguments):
    """A conversation with a call for each of `arguments`, and its result."""
    turns = list(HELLO)
    for number, text in enumerate(arguments):
        name, call, result = f"call_{number}", {"name": "tool_0", "arguments": text}, "A line of output.\n" * 8
        if route == CHAT:
            turns.append({"role": "assistant", "tool_calls": [{"id": name, "function": call}]})
            turns.append({"role": "tool", "tool_call_id": name, "content": result})
        elif route == RESPONSES:
            turns.append({"type": "function_call", "call_id": name, **call})
            turns.append({"type": "function_call_output", "call_id": name, "output": result})
        else:
            use = {"type": "tool_use", "id": name, "name": "tool_0", "input": json.loads(text)}
            turns.append({"role": "assistant", "content": [use]})
            turns.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]})
    return BODIES[route] | {"input" if route == RESPONSES else "messages": turns}


def tool(route, name, schema):
    function = {"name": name, "parameters": schema}
    forms = {CHAT: {"type": "function", "function": function}, RESPONSES: {"type": "function", **function}}
    return forms.get(route, {"name": name, "input_schema": schema})


def test_arguments_count_together_with_the_body(server):
    arguments = json.dumps({"a": [[]] * (MAX_CONTAINERS // 3)})
    assert "objects and arrays" in server.http.post(CHAT, json=calling(CHAT, [arguments] * 3)).text


@pytest.mark.parametrize("route", BODIES)
def test_a_refused_body_is_freed_without_a_collection(server, route):
    raw = json.dumps(BODIES[route] | {"stop": [0.5] * 100_000}).encode()
    server.http.post(route, content=raw)
    gc.disable()
    try:
        before = sys.getallocatedblocks()
        for _ in range(5):
            assert server.http.post(route, content=raw).status_code == 400
        wait_for(lambda: sys.getallocatedblocks() - before < 50_000, seconds=5)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_long_session_with_many_tools_passes(roomy, route):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "ab"}}
    tools = [tool(route, f"tool_{number}", schema) for number in range(200)]
    with serving(scripted(roomy, context=2**18)) as server:
        response = server.http.post(route, json=calling(route, ['{"a": "b"}'] * 800) | {"tools": tools})
    assert response.status_code == 200, response.text
    assert int(re.search(r'"(?:prompt|input)_tokens":(\d+)', response.text)[1]) > 200_000


def worst_values():
    """Each is far past a limit or just within it. One wide character makes Python keep a text in four bytes each."""
    yield "numbers past the limit", [1] * (ROOM // 2)
    yield "arrays past the limit", [[]] * (ROOM // 3)
    yield "numbers", [0.5] * (MAX_VALUES - 100)
    yield "token ids", [257] * (MAX_VALUES - 100)
    yield "long numbers", [10**4000] * (ROOM // 4002)
    yield "strings", [f"😀{number:048}" for number in range(MAX_STRINGS - 100)]
    yield "keys", {f"😀{number:044}": 0.5 for number in range(MAX_STRINGS - 100)}
    yield "objects", [{}] * (MAX_CONTAINERS - 100)
    yield "messages", [{"role": "user", "content": "😀" + "a" * 185}] * (MAX_STRINGS // 4 - 100)
    yield "parts", [{"type": "text", "text": "😀" + "a" * 185}] * (MAX_STRINGS // 4 - 100)
    yield "a text", "😀\n" + "a" * ROOM
    yield "a text near the context", "a " * 2**18
    yield "escapes", "😀" + '"' * (ROOM // 2)
    yield "a key", {"😀" + "a" * ROOM: 1}
    yield "a type", [{"type": "😀" + "a" * ROOM}]
    yield "a text that is rendered", "😀" + "a" * (2**21 - 2**19)
    yield "control tokens", "😀" + "<|end|>" * 2**18
    yield "messages that are rendered", [{"role": "user", "content": "😀<|end|>" + "a" * 190}] * 9_990
    for levels in (50, 180):
        yield f"{levels} levels", functools.reduce(lambda inner, _: [inner], range(levels), [1] * 250_000)
    wide = {f"{number:06}": 0.5 for number in range(MAX_STRINGS - MAX_CONTAINERS - 100)}
    floats = [0.5] * (MAX_VALUES - MAX_STRINGS - MAX_CONTAINERS)
    yield "some of each", [wide, floats, [{"a": 0.5}] * (MAX_CONTAINERS - 100)]


def places(route, value):
    """Bodies with `value` wherever one may stand. Those that might be answered are too long by themselves."""
    field, long = next(iter(BODIES[route])), "a " * 2**17 + "a"
    yield field, BODIES[route] | {field: value}
    yield "stop", BODIES[route] | {"stop": value}
    if isinstance(value, dict):
        yield "options", BODIES[route] | value
    if route == COMPLETIONS:
        return
    yield "content", BODIES[route] | {field: [{"role": "user", "content": value}]}
    typed = {"type": value} if route == RESPONSES else {"role": "user", "content": [{"type": value}]}
    yield "a type", BODIES[route] | {field: [typed]}
    too_long = BODIES[route] | {field: [{"role": "user", "content": long}]}
    yield "a schema", too_long | {"tools": [tool(route, "f", {"a": value})]}
    yield "a variable", too_long | {"chat_template_kwargs": {"a": value}}
    body = calling(route, [json.dumps({"a": value}, separators=",:", ensure_ascii=False)])
    yield "arguments", body | {field: [*body[field], {"role": "user", "content": long}]}


@contextmanager
def watched(server):
    """The growth of the server's peak memory in MB, and the longest pause in another client's stream.

    Of a pause, the time that the server waited for a core does not count, since other tests run beside this one.
    """
    status, times, done = Path(f"/proc/{server.process.pid}/status"), [], threading.Event()

    def megabytes(key):
        return int(re.search(rf"{key}:\s+(\d+)", status.read_text())[1]) * 1024 / 1e6

    def follow():
        body = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True, "logprobs": 0}
        with server.http.stream("POST", COMPLETIONS, json=body) as response:
            for _ in response.iter_raw():
                times.append((time.monotonic(), sum(process.cpu_times()[:2])))
                started.set()
                if done.is_set():
                    break

    cost, started, process = {}, threading.Event(), psutil.Process(server.process.pid)
    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow)
        assert started.wait(60)
        status.with_name("clear_refs").write_text("5")  # resets the peak
        before = megabytes("VmRSS")
        try:
            yield cost
        finally:
            done.set()
    following.result()
    pauses = (min(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(times))
    cost |= {"MB": megabytes("VmHWM") - before, "pause": max(pauses)}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("route", BODIES)
def test_the_worst_bodies_are_refused_cheaply(roomy, route, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # or what one body has freed hides the next one's cost
    costs = {}
    with command(roomy, "--context", str(2**18)) as server:
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**29,) * 2)
        for name, value in worst_values():
            for place, body in places(route, value):
                raw = json.dumps(body, separators=",:", ensure_ascii=False).encode()
                if len(raw) <= BODY_BYTES:
                    with watched(server) as costs[f"{name} as {place}"]:
                        response = server.http.post(route, content=raw)
                    assert (response.status_code, len(response.content) < 1000) == (400, True), (name, place)
        with watched(server) as costs["one-byte chunks"], connect(server) as connection:
            head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
            connection.sendall(head.encode() + b"1\r\n \r\n" * 200_000 + b"0\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 400")
    for measure in ("MB", "pause"):
        print(measure, max((round(cost[measure], 2), name) for name, cost in costs.items()))
    assert not {name: cost for name, cost in costs.items() if cost["MB"] >= 100 or cost["pause"] > 0.5}
