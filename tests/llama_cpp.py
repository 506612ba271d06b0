"""llama.cpp's own programs, as the oracle for what a GGUF file means."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

FOLDER = os.environ.get("LLAMA_CPP_BIN", Path(__file__).parents[1] / "build" / "llama.cpp" / "bin")
START_SECONDS = 120


def program(name):
    found = shutil.which(name, path=FOLDER) or shutil.which(name)
    return found or pytest.skip(f"needs llama.cpp's {name} on the path, or in the folder that LLAMA_CPP_BIN names")


def run(name, *arguments, stdin=b""):
    result = subprocess.run([program(name), *map(str, arguments)], input=stdin, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def tokenize(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", stdin=text.encode()))


@contextmanager
def server(path):
    """Yields a function that posts to a llama-server of our own, which keeps its cache in FP32."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 512 -t 2 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup --offline"
    command = [program("llama-server"), "-m", path, *options.split()]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=600) as response:
            return json.load(response)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(post):
                assert process.poll() is None, f"llama-server refused {path}"
                assert time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.05)
            yield post
        finally:
            process.kill()


def log_probabilities(post, tokens, vocabulary):
    """Of the token that follows `tokens`. The one that is drawn is fixed, since the server reports only whole text."""
    ascii_token = post("tokenize", content="a")["tokens"][0]
    reply = post("completion", prompt=tokens, n_predict=1, n_probs=vocabulary, logit_bias=[[ascii_token, 100]])
    found = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    return torch.tensor([found[token] for token in range(vocabulary)])


def _is_ready(post):
    try:
        return post("health")["status"] == "ok"
    except OSError:
        return False
