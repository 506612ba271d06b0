"""The command, in a process of its own: under a crowd, and under SIGTERM."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.server.helpers import BODIES, command, load, serving, wait_for

pytestmark = pytest.mark.slow

CLIENTS, REQUESTS = 64, 1000
ENDINGS = dict(zip(BODIES, ("[DONE]", "[DONE]", "response.incomplete", "message_stop"), strict=True))
QUESTIONS = [f"{'Shared words. ' * (index % 4)}Question {index}?" for index in range(16)]


def body_of(route, question, tokens):
    chat = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
    special = {
        "/v1/completions": {"prompt": question, "max_tokens": tokens},
        "/v1/responses": {"input": question, "max_output_tokens": tokens},
    }
    return special.get(route, chat) | {"ignore_eos": True, "temperature": 0}


def visit(http, number):
    """One request. A tenth leave early and a tenth are malformed. Returns the choices of a whole completion."""
    draw = random.Random(number)
    route, question = draw.choice(list(BODIES)), draw.choice(QUESTIONS)
    body = body_of(route, question, 8)
    if number % 10 == 0:
        with http.stream("POST", route, json=body_of(route, question, 1900) | {"stream": True}) as response:
            assert response.status_code == 200
            next(response.iter_raw())
    elif number % 10 == 5:
        bad = draw.choice([b"{", json.dumps(body | {"top_p": 7}), json.dumps(body_of(route, "long " * 500, 8))])
        assert http.post(route, content=bad).status_code == 400
    elif draw.random() < 0.5:
        assert ENDINGS[route] in http.post(route, json=body | {"stream": True}).text
    else:
        reply = http.post(route, json=body).json()
        assert 8 in (reply["usage"].get("completion_tokens"), reply["usage"].get("output_tokens"))
        return (question, reply["choices"]) if route == "/v1/completions" else None
    return None


def crowd(server, numbers):
    limits = httpx.Limits(max_connections=CLIENTS, max_keepalive_connections=0)
    http = httpx.Client(base_url=server.url, timeout=120, limits=limits, trust_env=False)
    with http, ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(filter(None, pool.map(lambda number: visit(http, number), numbers, timeout=600)))
    wait_for(lambda: server.metric("requests_total") >= numbers.stop)
    server.wait_until_idle()
    return answers


def assert_each_is_what_it_would_be_alone(server, answers):
    assert answers
    alone = {
        question: server.http.post("/v1/completions", json=body_of("/v1/completions", question, 8)).json()["choices"]
        for question in QUESTIONS
    }
    assert all(choices == alone[question] for question, choices in answers)


def test_a_crowd_is_answered_and_leaves_nothing_behind(folder):
    with command(folder) as server:
        process = psutil.Process(server.process.pid)
        answers = crowd(server, range(REQUESTS // 2))
        halfway = process.memory_info().rss
        answers += crowd(server, range(REQUESTS // 2, REQUESTS))
        growth = process.memory_info().rss - halfway
        print(f"{halfway / 2**20:.0f} MiB halfway, and then {growth / 2**20:+.1f}")
        assert growth < 32 * 2**20
        assert [server.metric("requests_total", status=status) for status in ("200", "400", "499")] == [800, 100, 100]
        assert_each_is_what_it_would_be_alone(server, answers)


def test_a_crowd_is_answered_from_a_cache_too_small_for_it(folder):
    with serving(load(folder, cache_tokens=512)) as server:
        assert_each_is_what_it_would_be_alone(server, crowd(server, range(150)))


def test_keys_may_repeat_and_clients_see_no_path(folder):
    with command(folder, "--api-key", "one", "--api-key", "two", key="one") as server:
        assert [model.id for model in server.openai.models.list()] == [folder.name]
        assert server.chat(max_tokens=1).model == folder.name
        assert server.http.get("/metrics", headers={"x-api-key": "two"}).is_success


def test_sigterm_lets_an_answer_finish(folder):
    body = body_of("/v1/completions", "Hello", 400) | {"stream": True, "stream_options": {"include_usage": True}}
    with command(folder) as server:
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            *_, usage, done = filter(None, response.iter_lines())
        assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 400
        assert done == "data: [DONE]"
        assert server.process.wait(60) == 0
