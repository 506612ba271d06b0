"""One question to a language model, through the official client of its API."""

import functools
import importlib
import os
import re
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.optimizer.settings import Endpoint
from warpsmith.optimizer.task import BackOff, TurnOver
from warpsmith.optimizer.workers.redaction import redact, treat_as_secret
from warpsmith.version import VERSION

CHARACTERS_PER_TOKEN = 3  # low for prose and about right for code

_ANTHROPIC_URL = "https://api.anthropic.com"
_ANTHROPIC_VERSION = "2023-06-01"
_PAUSES = (0.5, 2.0, 8.0)  # seconds before each retry
_TIMEOUT_SECONDS = 1800.0  # a long reply from a local model
_LIMITED = (402, 429, 529)  # out of credit, too many requests, overloaded
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 60.0, 6 * 3600.0
_TOO_LONG = re.compile(r"context.{0,3}(length|size|window|limit)|too long|max_(completion_)?tokens", re.IGNORECASE)
# OpenAI's answer when a model's reasoning takes all the room for its reply.
_OUTPUT_SPENT = re.compile(r"output limit was reached|try again with higher max_", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int  # of the question too
    cut_off: bool


class TooLong(WarpsmithError):
    """The question and the room asked for its reply are more than the model takes."""


class Chat:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._url = endpoint, endpoint.url or _ANTHROPIC_URL
        self._limit_field = "max_tokens"  # which every server knows, except for OpenAI's own newer models
        self.name = f"{endpoint.model} at {re.sub(r'(?<=//)[^/]*@|[?].*', '', self._url)}"
        if endpoint.key_env:
            treat_as_secret(endpoint.key_env)

    def ask(self, prompt: str, reply_tokens: int, stop: threading.Event) -> Reply:
        """Ask one question, retrying transient errors.

        Raises `BackOff` at a usage limit, and `TurnOver` once stopped.
        """
        pauses = iter(_PAUSES)
        while True:
            with self._client() as client:
                answer = self._in_background(client, redact(prompt), reply_tokens)
                while not wait([answer], 0.1).done:
                    if stop.is_set():
                        raise TurnOver
            if (error := answer.exception()) is None:
                return answer.result()
            if getattr(error, "status_code", None) == 400 and _OUTPUT_SPENT.search(str(error)):
                return Reply("", len(prompt) // CHARACTERS_PER_TOKEN + reply_tokens, cut_off=True)
            if stop.wait(self._pause_after(error, next(pauses, None))):
                raise TurnOver

    def _client(self) -> Any:
        """A client that sends only what the plan names. It follows no redirect, which could take the key anywhere."""
        api, key = self._endpoint.api, self._key()
        try:
            library = importlib.import_module(api)
        except ImportError:
            raise WarpsmithError(f"{self.name} needs its client: pip install 'warpsmith[{api}]'") from None
        hooks = {"request": [functools.partial(self._replace_headers, key)]}
        return (library.OpenAI if api == "openai" else library.Anthropic)(
            base_url=self._url,
            api_key=key,
            max_retries=0,
            timeout=library.Timeout(_TIMEOUT_SECONDS, connect=10),
            http_client=library.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    def _replace_headers(self, key: str, request: Any) -> None:
        """Replace all headers, since the clients add some from the environment that are meant for other servers."""
        headers = {
            "Host": request.url.netloc.decode(),
            "User-Agent": f"warpsmith/{VERSION}",
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Content-Length": str(len(request.content)),
        }
        if self._endpoint.api == "openai":
            headers["Authorization"] = f"Bearer {key}"
        else:
            headers |= {"X-Api-Key": key, "Anthropic-Version": _ANTHROPIC_VERSION}
        if request.url.username or request.url.password:
            headers["Authorization"] = request.headers["Authorization"]
        request.headers.clear()
        request.headers.update(headers)

    def _key(self) -> str:
        variable = self._endpoint.key_env
        if variable is None and self._endpoint.url is None:
            raise ArgumentError(f"{self.name} needs a key; key_env should name the variable that holds it")
        key = "none" if variable is None else os.environ.get(variable, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            found = "has spaces or odd characters" if key else "is not set"
            raise ArgumentError(f"the variable that key_env names {found}; it should hold the key for {self.name}")
        return key

    def _in_background(self, client: Any, prompt: str, reply_tokens: int) -> Future[Reply]:
        """Send the request from a daemon thread, so that a job can end while a model is still writing."""
        answer: Future[Reply] = Future()

        def request() -> None:
            try:
                answer.set_result(self._request(client, prompt, reply_tokens))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=request, daemon=True).start()
        return answer

    def _request(self, client: Any, prompt: str, reply_tokens: int) -> Reply:
        question = {"model": self._endpoint.model, "messages": [{"role": "user", "content": prompt}]}
        if self._endpoint.api == "openai":
            response = client.chat.completions.create(**question, **{self._limit_field: reply_tokens})
            choice = response.choices[0]
            text, cut_off = choice.message.content or "", choice.finish_reason == "length"
            counts = ("prompt_tokens", "completion_tokens")
        else:
            response = client.messages.create(**question, max_tokens=reply_tokens)
            text = "".join(block.text for block in response.content if block.type == "text")
            cut_off = response.stop_reason in ("max_tokens", "model_context_window_exceeded")
            counts = ("input_tokens", "output_tokens")
        counted = sum(getattr(response.usage, name, 0) or 0 for name in counts)
        text = redact(text).replace("\0", "").encode(errors="replace").decode()
        return Reply(text, counted if counted > 0 else len(prompt + text) // CHARACTERS_PER_TOKEN, cut_off)

    def _pause_after(self, error: BaseException, pause: float | None) -> float:
        """Seconds until the next try. `pause` is None after the last. No error is chained, as it may hold the key."""
        status, words = getattr(error, "status_code", None), " ".join(redact(str(error)).split())[:500]
        if status in _LIMITED:
            asked = _retry_after(error)
            if pause is None or (asked or 0) > max(_PAUSES):
                raise BackOff(asked or _BACKOFF_SECONDS, f"{self.name} is at a limit: {words}")
            return pause if asked is None else asked
        if status == 400 and "max_completion_tokens" in words and self._limit_field == "max_tokens":
            self._limit_field = "max_completion_tokens"
            return 0
        if status and 300 <= status < 400:
            raise WarpsmithError(f"{self.name} answers with a redirect ({status}); url should be the final address")
        if status == 413 or (status and _TOO_LONG.search(words)):
            raise TooLong(f"{self.name} has too small a context: {words}")
        if status and status < 500 and status not in (408, 409):
            raise WarpsmithError(f"{self.name} refuses the request: {words}")
        if pause is None:
            from_client = type(error).__module__.startswith(self._endpoint.api)
            raise WarpsmithError(f"{self.name} fails: {words if from_client else 'its answer is not a chat reply'}")
        return pause


def _retry_after(error: Any) -> float | None:
    header = error.response.headers.get("retry-after", "")
    return min(float(header), _MAX_BACKOFF_SECONDS) if re.fullmatch(r"\d+(\.\d+)?", header) else None


def ask(endpoint: Endpoint, prompt: str, reply_tokens: int = 2048) -> str:
    return Chat(endpoint).ask(prompt, reply_tokens, threading.Event()).text
