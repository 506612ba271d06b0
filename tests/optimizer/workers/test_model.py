import threading
import traceback

import pytest

from tests.optimizer.workers.bench import KEY, Coordinator, failing, lesson, passing, task
from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.settings import Endpoint, ModelSettings
from warpsmith.optimizer.task import Attempt, BackOff, Exhausted, Proposal
from warpsmith.optimizer.workers import ask, make_workers
from warpsmith.optimizer.workers.model import TokenBudget

both_apis = pytest.mark.parametrize("api", ["openai", "anthropic"])


def kernel(name):
    return f"Try {name}.\n```cpp\nvoid run() {{ {name}(); }}\n```\n"


@pytest.fixture
def worker_factory(server, tmp_path):
    def worker_factory(*script, api="openai", **settings):
        return make_workers(ModelSettings(**server.play(*script, api=api) | settings), tmp_path)[0]

    return worker_factory


@both_apis
def test_the_model_sees_each_verdict_and_the_best_so_far(worker_factory, server, api):
    won = passing(2, log="Used 40 registers", fraction=0.5, binding_unit="memory", leads=True)
    outcomes = iter([failing("error: first is not declared"), won, passing(1)])
    coordinator = Coordinator(lambda proposal: next(outcomes))
    worker = worker_factory(kernel("first"), kernel("second"), kernel("third"), api=api)
    coordinator.turn(worker, attempts=3, body="Rule  one.", direction="Fuse it.", lessons=(lesson(),))
    assert [(proposal.note, proposal.tokens) for proposal in coordinator.proposals][1] == ("Try second.", 100)
    first, second, third = server.prompts
    for words in ("Rule  one.", "Fuse it.", "The winner.", "def run(x, norm_weight, eps)", "tokens=1024", "omp simd"):
        assert words in first
    assert "first();" in second
    assert "error: first is not declared" in second
    for words in ("second();", "Used 40 registers", "50.0% of the limit set by memory"):
        assert words in third
    assert KEY in server.requests[0]["headers"]


def test_a_new_worker_carries_on_from_the_ledger(worker_factory, server):
    coordinator = Coordinator(lambda proposal: failing("error: the old mistake")).turn(worker_factory(kernel("first")))
    tuned = Proposal(solution_from_source("start.cpp", "#define A 1  // knob: 1, 2"), {"A": 2})
    coordinator.turn(worker_factory(kernel("second")), best=Attempt(1, "search", "first", tuned, passing()))
    assert "error: the old mistake" in server.prompts[0]
    assert "#define A 2" in server.prompts[0]


@both_apis
@pytest.mark.parametrize("fault", [(500, "oops"), (429, "slow", {"retry-after": 0}), None, b"<html>", b"{}"])
def test_a_passing_fault_is_retried(worker_factory, api, fault):
    assert Coordinator().turn(worker_factory(fault, fault, kernel("fine"), api=api)).sources == [
        "void run() { fine(); }\n"
    ]


@both_apis
def test_a_long_rate_limit_backs_off_with_no_attempt(worker_factory, server, api):
    coordinator = Coordinator()
    with pytest.raises(BackOff) as rest:
        coordinator.turn(worker_factory((429, "slow down", {"retry-after": 90}), api=api))
    assert (rest.value.seconds, len(server.requests), coordinator.history) == (90, 1, [])


@both_apis
@pytest.mark.parametrize(("status", "requests"), [(401, 1), (503, 4)])
def test_a_lasting_fault_is_reported_without_the_key(worker_factory, server, api, status, requests):
    with pytest.raises(WarpsmithError, match=rf"scripted at http://127.*{status}.*bad key REDACTED") as error:
        worker_factory((status, f"bad key {KEY}"), api=api).check()
    assert KEY not in "".join(traceback.format_exception(error.value))
    assert len(server.requests) == requests


@both_apis
@pytest.mark.parametrize("key_env", ["MODEL_PASS", None])
def test_only_what_the_plan_names_is_sent(worker_factory, server, monkeypatch, api, key_env):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{api.upper()}_{name}", "private")
    headers = ("X-Gateway", "Authorization", "X-Api-Key", "User-Agent", "Cookie", "Host")
    monkeypatch.setenv(f"{api.upper()}_CUSTOM_HEADERS", "\n".join(f"{name}: private" for name in headers))
    worker_factory("ready", api=api, key_env=key_env).check()
    [request] = server.requests
    assert "private" not in str(request)
    assert (KEY in request["headers"]) == bool(key_env)


@both_apis
def test_a_password_in_the_url_is_sent(server, api):
    settings = server.play("ready", api=api)
    ask(Endpoint(**settings | {"url": settings["url"].replace("//", "//me:word@")}), "Ready?")
    assert "Basic bWU6d29yZA==" in server.requests[0]["headers"]


@both_apis
def test_the_key_follows_no_redirect(worker_factory, server, api):
    with pytest.raises(WarpsmithError, match="final address"):
        worker_factory((307, "moved", {"location": "/elsewhere"}), "ready", api=api).check()
    assert len(server.requests) == 1


def test_reasoning_that_takes_the_whole_reply_is_no_fault_of_the_context(worker_factory, server):
    spent = 400, "Could not finish the message because max_tokens or model output limit was reached."
    assert "answers" in worker_factory(spent).check()
    assert Coordinator().turn(worker_factory(spent, kernel("short"))).sources == ["void run() { short(); }\n"]
    assert "was cut off" in server.prompts[1]
    assert server.requests[0]["max_tokens"] == server.requests[1]["max_tokens"]


def test_a_key_in_a_reply_never_reaches_a_solution(worker_factory):
    [proposal] = Coordinator().turn(worker_factory(kernel(KEY))).proposals
    assert KEY not in repr(proposal)
    assert "REDACTED();" in proposal.solution.to_json()


def test_a_missing_key_is_an_error_before_any_request(worker_factory, server):
    with pytest.raises(ArgumentError, match="key_env names is not set"):
        worker_factory("ready", key_env="NO_SUCH_VARIABLE").check()
    assert not server.requests


@both_apis
def test_a_cut_off_reply_is_asked_for_again_and_its_tokens_count(worker_factory, server, api):
    cut = {"text": "```cpp\nvoid run() { unfini", "cut_off": True}
    [proposal] = Coordinator().turn(worker_factory(cut, "I would rather not.", kernel("whole"), api=api)).proposals
    assert (proposal.note, proposal.tokens) == ("Try whole.", 300)
    assert "was cut off" in server.prompts[1]
    assert "had no fenced code block" in server.prompts[2]


@pytest.mark.parametrize("language", ["cpp", "triton"])
def test_a_model_that_writes_no_kernel_still_spends_attempts(worker_factory, server, language):
    assert Coordinator().turn(worker_factory("No."), attempts=2, language=language).sources == ["No.", "No."]
    assert len(server.requests) == 6


def test_the_kernel_is_told_from_drafts_and_excerpts(worker_factory):
    reply = (
        f"<think>{kernel('a_much_longer_draft')}</think>{kernel('real')}```sh\ng++ -O3 -march=native kernel.cpp\n```"
    )
    assert Coordinator().turn(worker_factory(reply)).sources == ["void run() { real(); }\n"]


def test_the_context_stays_bounded_and_keeps_the_rules_and_the_verdict(worker_factory, server):
    coordinator = Coordinator(lambda proposal: failing("error: the first\n" + "more\n" * 9000))
    coordinator.turn(worker_factory(kernel("x" * 30_000), context=4096), attempts=15, body="The rules.")
    for request, prompt in zip(server.requests, server.prompts, strict=True):
        assert len(prompt) // 3 + request["max_tokens"] <= 4096
    assert "The rules." in server.prompts[-1]
    assert "error: the first" in server.prompts[-1]


def test_the_context_shrinks_to_what_the_server_takes(worker_factory, server):
    def small(request):
        fits = len(request["messages"][0]["content"]) // 3 + request["max_tokens"] <= 3000
        return kernel("fits") if fits else (400, "the request exceeds the available context size")

    assert len(Coordinator().turn(worker_factory(small), attempts=2).history) == 2
    assert server.requests[-1]["max_tokens"] <= server.requests[-2]["max_tokens"] < server.requests[0]["max_tokens"]
    with pytest.raises(ArgumentError, match="room for a reply"):
        Coordinator().turn(worker_factory(small), body="Rules. " * 3000)


def test_the_newer_name_for_the_limit_is_used_where_the_older_is_refused(server):
    assert ask(Endpoint(**server.play((400, "use 'max_completion_tokens'"), "hello")), "Hi") == "hello"
    assert "max_completion_tokens" in server.requests[1]


def test_the_token_budget_holds_across_turns_and_restarts(worker_factory, server):
    coordinator = Coordinator()
    with pytest.raises(Exhausted):
        coordinator.turn(worker_factory({"text": kernel("a"), "tokens": 3000}, tokens=10_000), attempts=9)
    assert sum(proposal.tokens for proposal in coordinator.proposals) == 9000
    assert server.requests[-1]["max_tokens"] < 4000
    with pytest.raises(Exhausted):
        coordinator.turn(worker_factory(kernel("b"), tokens=10_000), tokens_spent=9000)
    assert not server.requests


def test_copies_cannot_both_spend_the_last_tokens():
    budget = TokenBudget(1000)
    with budget.reserve(100, 600), pytest.raises(BackOff), budget.reserve(100, 600):
        pass
    with budget.reserve(100, 2000) as allowed:
        assert allowed == 900


def test_a_stopped_job_does_not_wait_for_the_model(worker_factory):
    coordinator, returned = Coordinator(), threading.Event()
    coordinator.turn(worker_factory(lambda request: (coordinator.stop.set(), returned.wait(60), None)[-1]))
    returned.set()
    assert not coordinator.history


def test_the_passage_that_bears_on_the_direction_is_shown(worker_factory, server, tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.md").write_text(f"Filler about other things, page {number}.")
    (tmp_path / "z.md").write_text("A swizzle spreads rows over banks.")
    (tmp_path / "binary.txt").write_bytes(b"swizzle\0")
    Coordinator().turn(worker_factory(kernel("a")), docs=(tmp_path,), direction="Swizzle the tile.")
    assert "spreads rows over banks" in server.prompts[0]
    assert server.prompts[0].count("Filler") == 5


def test_a_language_must_suit_the_device(worker_factory):
    assert worker_factory("").accepts(task(device="cuda:1", language="cute"))
    assert not worker_factory("").accepts(task(language="cuda"))
