import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.optimizer.workers.bench import KEY
from warpsmith.optimizer.workers import chat


@pytest.fixture(autouse=True)
def only_our_key(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "ANTHROPIC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MODEL_PASS", KEY)  # a name that only the plan marks as secret


class Handler(BaseHTTPRequestHandler):
    """Plays the next step: text, a reply's fields, (status, message, headers), raw bytes, or a function to run."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request | {"headers": str(self.headers), "path": self.path})
        step = self.server.script.pop(0) if len(self.server.script) > 1 else self.server.script[0]
        if (step := step(request) if callable(step) else step) is None:
            return  # hangs up
        status, headers, body = 200, {}, step
        if isinstance(step, tuple):
            status, message, headers = (*step, {})[:3]
            body = json.dumps({"error": {"message": message}}).encode()
        elif not isinstance(step, bytes):
            body = json.dumps(self.reply(**({"text": step} if isinstance(step, str) else step))).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def reply(self, text, cut_off=False, tokens=100):
        if self.path.endswith("/messages"):
            content = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": text}]
            usage = {"input_tokens": tokens - 1, "output_tokens": 1}
            return {"content": content, "stop_reason": "max_tokens" if cut_off else "end_turn", "usage": usage}
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "length" if cut_off else "stop"}
        return {"choices": [choice], "usage": {"prompt_tokens": tokens - 1, "completion_tokens": 1}}

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def play(self, *script, api="openai"):
        """The settings that reach it. The last step repeats."""
        self.script, self.requests = list(script), []
        url = f"http://127.0.0.1:{self.server_port}{'/v1' if api == 'openai' else ''}"
        return {"model": "scripted", "api": api, "url": url, "key_env": "MODEL_PASS"}

    @property
    def prompts(self):
        return [request["messages"][0]["content"] for request in self.requests]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(chat, "_PAUSES", (0.01, 0.01, 0.02))
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
