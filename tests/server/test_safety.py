"""Bad requests, limits, keys, clients that leave, and an engine that fails."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import httpx
import openai
import pytest
from safetensors.torch import load_file, save_file

from tests.server.helpers import BODIES, CHAT_TOOLS, HELLO, held, load, opened, serving, wait_for
from warpsmith.errors import DeviceError
from warpsmith.ops.batch import PAGE_TOKENS
from warpsmith.server.guard import BODY_BYTES

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
LONG = {"prompt": "Hello", "max_tokens": 30, "ignore_eos": True, "temperature": 0}


def said(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"n": 129}, "n is 129"),
        (CHAT, {"logit_bias": {"five": 1}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"structured_outputs": {"regex": "(?=a)"}, "stream": True}, "look-around"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"best_guess": 1, "stream": True}, "best_guess"),
        (CHAT, {"temperature": -1, "stream": True}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"seed": 10**4000}, "seed"),
        (CHAT, {"top_k": 10**4000}, "top_k"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"cache_salt": ""}, "cache_salt"),
        (CHAT, {"presence_penalty": 3}, "presence_penalty"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"stop": [5]}, "stop[0]"),
        (CHAT, {"stop": "a" * 257}, "stop is 'aaa"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        (CHAT, said({"type": "scent"}), "messages[0].content[0] is of the type 'scent'"),
        (CHAT, {"tools": CHAT_TOOLS}, "tools is not supported for this model"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "strict": 1}}]}, "function.strict"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        (COMPLETIONS, {"max_tokens": 0}, "echo"),
        (COMPLETIONS, {"prompt": ["a"] * 5, "n": 128}, "at most 512"),
        (COMPLETIONS, {"suffix": "b"}, "fill-in-the-middle"),
        (COMPLETIONS, {"prompt": [5, 10**6], "stream": True}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [10**4000]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": ""}, "prompt is empty"),
        (COMPLETIONS, {"prompt": [5] * 512}, "512 tokens"),
        (COMPLETIONS, {"prompt": "a" * 10**6}, "1000000 characters"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"input": [{"type": "function_call", "call_id": "", "name": "f", "arguments": {}}]}, "arguments"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "schema is missing"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id is missing"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is missing"),
        (MESSAGES, said({"type": "scent"}), "messages[0].content[0] is of the type 'scent'"),
        (MESSAGES, said({"type": ["image"] * 999}), "messages[0].content[0] is of the type"),
        (MESSAGES, said({"type": "text", "text": 5}), "messages[0].content[0].text is 5"),
        (MESSAGES, said({"type": "text", "text": "a" * 600}), "prompt is too long"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "cannot be enforced"),
    ],
)
def test_a_400_names_what_is_wrong(server, route, fields, named):
    response = server.http.post(route, json=BODIES[route] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]
    assert len(error["message"]) < 400
    assert response.json().get("type") == ("error" if route == MESSAGES else None)


@pytest.mark.parametrize("route", BODIES)
def test_no_body_or_value_is_an_internal_error(server, route):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"seed": NaN}', b'{"prompt": "\\ud800"}'):
        assert server.http.post(route, content=body).status_code == 400
    for name in (*BODIES[route], "stop", "tools", "tool_choice", "system", "top_k", "temperature", "logprobs"):
        for value in (-(10**400), "", [[]], [{"type": [], "role": {}}], {"type": None}):
            assert server.http.post(route, json=BODIES[route] | {name: value}).status_code in (200, 400), (name, value)


def test_a_number_too_long_to_read_is_pointed_at(server):
    response = server.http.post(CHAT, content=b'{"seed": 1' + b"0" * 5000 + b"}")
    assert response.status_code == 400
    assert "number out of range at line 1" in response.text


def test_options_that_change_nothing_pass(server):
    idle = {"n": 1, "user": "me", "logit_bias": {}, "audio": None, "response_format": {"type": "text"}, "top_k": -1}
    assert server.http.post(CHAT, json=BODIES[CHAT] | idle).status_code == 200


def test_each_client_reads_its_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(audio={"voice": "ash", "format": "wav"})
    assert (caught.value.param, caught.value.code) == ("audio", "unsupported_parameter")
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings is not a route"):
        server.openai.embeddings.create(model="any", input="a")
    with pytest.raises(anthropic.NotFoundError) as caught:
        server.anthropic.messages.batches.list()
    assert caught.value.body["error"]["type"] == "not_found_error"
    assert server.http.get(CHAT).status_code == 405


def test_a_long_body_gets_413_declared_or_not(server):
    with opened(server, CHAT, {}, length=BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    response = server.http.post(MESSAGES, content=iter([b" " * BODY_BYTES, b"{}"]))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


def test_a_body_that_never_comes_gets_408(server, monkeypatch):
    monkeypatch.setattr("warpsmith.server.guard.BODY_SECONDS", 0.05)
    with opened(server, CHAT, {}, length=9) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("origin", "status"),
    [("https://page.example", 403), ("null", 403), ("http://localhost:3000", 200), ("vscode-file://app", 200)],
)
def test_a_web_page_cannot_use_an_unguarded_server(server, origin, status):
    assert server.http.post(CHAT, json=BODIES[CHAT], headers={"origin": origin}).status_code == status


@pytest.mark.parametrize("host", ["rebound.example:80", "localhost.example", "127.0.0.1.example", "notlocalhost"])
def test_a_foreign_host_cannot_use_an_unguarded_server(server, host):
    responses = [server.http.post(route, json=body, headers={"host": host}) for route, body in BODIES.items()]
    responses += [server.http.get(route, headers={"host": host}) for route in ("/v1/models", "/metrics")]
    assert {response.status_code for response in responses} == {403}


@pytest.mark.parametrize(
    "host", ["LocalHost:1", "app.localhost", "[::1]:80", "host.docker.internal", socket.gethostname()]
)
def test_this_machines_names_pass(server, host):
    assert server.http.get("/v1/models", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    before = server.metric("requests_total", status="499")
    with held(server.engine):
        with opened(server, COMPLETIONS, LONG | {"stream": stream}):
            wait_for(lambda: server.metric("cache_pages_used"))
        server.wait_until_idle()
    wait_for(lambda: server.metric("requests_total", status="499") == before + 1)


def test_a_key_guards_all_but_health(folder):
    with serving(load(folder), api_keys=["sesame"]) as server:
        assert server.chat(max_tokens=1).usage.completion_tokens == 1
        assert server.anthropic.messages.create(model="any", messages=HELLO, max_tokens=1).usage.output_tokens == 1
        for headers in ({}, {"authorization": "Bearer sesam"}, {"x-api-key": "é".encode()}):
            responses = [server.http.post(route, json=body, headers=headers) for route, body in BODIES.items()]
            responses += [server.http.get(route, headers=headers) for route in ("/v1/models", "/metrics")]
            assert {response.status_code for response in responses} == {401}
        assert server.http.get("/health").status_code == 200
        assert server.http.get("/v1/models", headers={"x-api-key": "sesame", "host": "proxy.example"}).is_success


@pytest.mark.parametrize("route", BODIES)
def test_keys_and_salts_share_no_cache_and_counts_are_whole_pages(folder, route):
    text = "The PIN is 1234. " * 5
    field = next(iter(BODIES[route]))
    body = BODIES[route] | {field: said({"type": "text", "text": text})["messages"] if field == "messages" else text}

    def cached(key, salt=None):
        reply = server.http.post(route, json=body | {"cache_salt": salt}, headers={"x-api-key": key})
        return int(re.search(r'"(?:cached|cache_read_input)_tokens":(\d+)', reply.text)[1])

    with serving(load(folder), api_keys=["one", "two"]) as server:
        callers = [("one",), ("two",), ("one", "1:"), ("one", "salt"), ("two", "salt")]
        assert [cached(*caller) for caller in callers] == [0] * 5
        again = [cached(*caller) for caller in callers]
        assert all(count > 0 and count % PAGE_TOKENS == 0 for count in again)
        wait_for(lambda: server.metric("cached_tokens_total") == sum(again))


def test_a_full_queue_gets_429_and_then_room(folder):
    with serving(load(folder), max_requests=2) as server, ThreadPoolExecutor() as pool:
        with held(server.engine):
            admitted = [pool.submit(server.http.post, COMPLETIONS, json=LONG) for _ in range(2)]
            wait_for(lambda: server.metric("requests_running") == 2)
            with pytest.raises(openai.RateLimitError):
                server.chat(max_tokens=1)
        assert [future.result().status_code for future in admitted] == [200, 200]
        assert server.chat(max_tokens=1).choices


def test_stopping_lets_a_running_answer_finish(folder):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port))

    with serving(load(folder)) as server, ThreadPoolExecutor() as pool:
        with held(server.engine):
            running = pool.submit(server.http.post, COMPLETIONS, json=LONG)
            wait_for(lambda: server.metric("requests_running"))
            server.service.stop()
            wait_for(refuses)
        assert running.result().json()["usage"]["completion_tokens"] == 30


@pytest.mark.parametrize(
    ("route", "last_words"), [(CHAT, '"server_error"'), (RESPONSES, "response.failed"), (MESSAGES, "event: error")]
)
def test_a_request_that_breaks_a_step_fails_alone(server, monkeypatch, route, last_words):
    expected = server.http.post(COMPLETIONS, json=LONG).json()["choices"]
    engine, run = server.engine, server.engine.core.runner.run

    def poisoned(step):
        if any(sequence.sampling.seed == 13 for sequence in engine.core.scheduler.running):
            raise RuntimeError("unlucky")
        return run(step)

    monkeypatch.setattr(engine.core.runner, "run", poisoned)
    with ThreadPoolExecutor() as pool, held(engine):
        innocent = pool.submit(server.http.post, COMPLETIONS, json=LONG)
        wait_for(lambda: server.metric("requests_running"))
        assert server.http.post(route, json=BODIES[route] | {"seed": 13}).status_code == 500
        assert last_words in server.http.post(route, json=BODIES[route] | {"seed": 13, "stream": True}).text
    assert innocent.result().json()["choices"] == expected


def test_each_client_hears_of_logits_that_are_not_finite(folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][load(folder).tokenizer.encode("~", special=False)] = float("nan")
    save_file(weights, damaged / "model.safetensors")
    messages, cause = [{"role": "user", "content": "~"}], "damaged weights"
    with serving(load(damaged)) as server:
        chat = partial(server.chat, messages)
        completion = partial(server.openai.completions.create, model="any", prompt="~")
        response = partial(server.openai.responses.create, model="any", input="~")
        message = partial(server.anthropic.messages.create, model="any", messages=messages, max_tokens=4)
        for ask in (chat, completion, response, message):
            with pytest.raises((openai.InternalServerError, anthropic.InternalServerError), match=cause):
                ask()
        for ask in (chat, completion, message):
            with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
                list(ask(stream=True))
        *_, last = response(stream=True)
        assert (last.type, last.response.status) == ("response.failed", "failed")
        assert cause in last.response.error.message
        wait_for(lambda: server.metric("requests_total", status="500") == 8)
        assert server.chat(max_tokens=1, temperature=0).choices


def test_an_engine_that_does_not_recover_ends_the_server(folder):
    with serving(load(folder)) as server:
        server.engine.core.runner.run = None
        assert server.http.post(COMPLETIONS, json=LONG).status_code == 500
        server.thread.join(60)
        assert isinstance(server.error, DeviceError)
        server.error = None


@pytest.mark.parametrize(
    ("route", "fields", "param", "code"),
    [
        (CHAT, {"top_p": 2.0}, "top_p", None),
        (CHAT, {"tools": CHAT_TOOLS}, "tools", None),
        (CHAT, {"chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs", None),
        (COMPLETIONS, {"prompt": [5, 10**6]}, "prompt", None),
        (RESPONSES, {"tool_choice": "required"}, "tool_choice", None),
        (RESPONSES, {"input": "a" * 600}, None, "context_length_exceeded"),
    ],
)
def test_an_error_from_below_the_protocol_has_its_field(server, route, fields, param, code):
    error = server.http.post(route, json=BODIES[route] | fields).json()["error"]
    assert (error["param"], error["code"]) == (param, code)
