"""A server on loopback in this process, with a real engine or one that recites a script."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import warpsmith
from warpsmith.server import Service, bind

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
ANTHROPIC_TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]

# The least that each route takes.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4},
}


class Client:
    """The official clients check every reply against their own types, and never retry."""

    def __init__(self, url, key="none"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.key = key
        common = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **common
        )
        self.anthropic = anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **common
        )

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics", headers={"x-api-key": self.key}).text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"warpsmith_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metric, ("requests_running", "requests_waiting", "cache_pages_used"))))

    def close(self):
        for client in (self.http, self.openai, self.anthropic):
            client.close()


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)


def opened(server, route, body, length=None):
    """A connection that has sent a request."""
    raw, connection = json.dumps(body).encode(), connect(server)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(raw)}\r\n\r\n"
    connection.sendall(head.encode() + raw)
    return connection


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def load(model, context=None, cache_tokens=4096):
    return warpsmith.load(model, device="cpu", context=context, cache_tokens=cache_tokens)


@contextmanager
def serving(engine, *, api_keys=(), max_requests=256, defaults=None):
    def run():
        try:
            service.run()
        except Exception as error:
            client.error = error

    with bind("127.0.0.1", 0) as listener:
        service = Service("tiny", engine, listener, api_keys=api_keys, max_requests=max_requests, defaults=defaults)
        client = Client(service.url, *api_keys[:1])
        client.service, client.engine, client.tokenizer, client.error = service, engine, engine.tokenizer, None
        client.thread = threading.Thread(target=run, daemon=True)
        client.thread.start()
        try:
            yield client
        finally:
            client.close()
            service.stop()
            client.thread.join(60)
    assert not client.thread.is_alive()
    assert client.error is None


@contextmanager
def held(engine):
    """While inside, the engine makes at most one token for each request: its steps do nothing after that."""
    step = engine.core.step

    def stalled():
        if not engine.core.stats().waiting and all(one.answer for one in engine.core.scheduler.running):
            time.sleep(0.002)
            return []
        return step()

    engine.core.step = stalled
    try:
        yield
    finally:
        del engine.core.step


@contextmanager
def command(model, *flags, key="none"):
    """`warpsmith serve` in a process of its own, at the address that it prints."""
    arguments = [sys.executable, "-m", "warpsmith", "serve", str(model), "--port", "0", "--device", "cpu", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "WARPSMITH_API_KEY"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as log:
        process = subprocess.Popen(arguments, stderr=log, env=environment)
        try:
            wait_for(lambda: process.poll() is not None or re.search("^Serving.*\n", path.read_text(), re.M), 900)
            assert process.poll() is None, path.read_text()
            with closing(Client(re.search(r"http://127\.0\.0\.1:\d+", path.read_text())[0], key)) as client:
                client.process = process
                yield client
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in path.read_text()
