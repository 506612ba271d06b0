"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from warpsmith.chat.answer import Answer
from warpsmith.server.worker import Worker

DISCONNECTED = 499  # the status under which proxies log a client that left

_SECONDS = tuple(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5))
# In the order of `Stats`.
_GAUGES = {
    "requests_running": "Requests that hold pages.",
    "requests_waiting": "Requests that wait for room in the cache or the batch.",
    "cache_pages_used": "Pages that requests hold. Those kept only for reuse count as free.",
    "cache_pages": "Pages in the cache.",
}


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warpsmith_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"warpsmith_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def gauge(index: int, name: str) -> None:
            Gauge(f"warpsmith_{name}", _GAUGES[name], registry=registry).set_function(lambda: worker.usage[index])

        self.requests = counter("requests", "Requests for an answer that have ended.", "route", "status")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.between_tokens = seconds("time_between_tokens", "From one token of an answer to the next.")
        self._prompt = counter("prompt_tokens", "Tokens in the prompts of ended requests.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the cache.")
        self._generated = counter("generated_tokens", "Tokens in the answers of ended requests.")
        self._drafted = counter("drafted_tokens", "Drafts that were verified for those answers.")
        self._accepted = counter("accepted_tokens", "Drafts that were right.")
        for index, name in enumerate(_GAUGES):
            gauge(index, name)

    def count(self, answer: Answer) -> None:
        self._prompt.inc(answer.prompt_tokens)
        self._cached.inc(answer.cached_tokens)
        self._generated.inc(answer.tokens)
        self._drafted.inc(answer.drafted_tokens)
        self._accepted.inc(answer.accepted_tokens)
