"""The engine over the real kernels. On a GPU these also run the graphs and the early launches."""

import random

import pytest
import torch

from tests.checkpoints import reference_logits, write_checkpoint
from tests.engine.helpers import EagerGraphs, assert_idle, chain_prefills, prompts_of, random_traffic
from warpsmith import jit
from warpsmith.engine import chains, load
from warpsmith.engine.runner import BUCKETS

# BF16 moves these logits, whose deviation is 1, by a few hundredths. A wrong token lies about 3 from the top.
MARGIN = 0.15


@pytest.fixture(scope="module")
def smooth_folder(tmp_path_factory):
    """Every expert is routed to, so that no rounding can change the choice."""
    return write_checkpoint(tmp_path_factory.mktemp("smooth"), num_experts=2, dtype=torch.bfloat16)


@pytest.fixture
def engine(smooth_folder, device):
    engine = load(smooth_folder, device=device, context=96, cache_tokens=1024)
    engine._runs_ahead, engine._runner.buckets = True, BUCKETS
    yield engine
    assert_idle(engine)


def assert_greedy(folder, prompt, answer):
    logits = reference_logits(folder, prompt + answer)[len(prompt) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(answer)), answer]).max() < MARGIN


def assert_right(folder, prompt, done, presence_penalty=0, frequency_penalty=0, **_):
    """As `assert_greedy`, with the penalties, and the log-probabilities if it has them."""
    logprobs = reference_logits(folder, prompt + done.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
    drawn = torch.nn.functional.one_hot(torch.tensor(done.token_ids), logprobs.shape[1])
    counts = drawn.cumsum(0) - drawn
    scores = logprobs - presence_penalty * (counts > 0) - frequency_penalty * counts
    assert (scores.amax(1) - scores[drawn.bool()]).max() < MARGIN
    for row, token, (own, likeliest) in zip(logprobs, done.token_ids, done.logprobs or [], strict=False):
        assert all(abs(row[other] - value) < MARGIN for other, value in [(token, own), *likeliest])


def test_a_batch_that_shrinks_and_grows_stays_greedy(smooth_folder, engine, launches):
    engine._scheduler.chunk_tokens = 50
    prompts = prompts_of(1, 30, 31, 62, 3, 4, 5, 6, 7, 8, 29)
    counts = [9, 8, 8, 6, 3, 3, 3, 3, 2, 3, 5]
    answers = [engine.add(p, max_tokens=n, ignore_eos=True) for p, n in zip(prompts[:-1], counts, strict=False)]
    while len(answers[0].token_ids) < 4:
        engine.step()
    answers.append(engine.add(prompts[-1], max_tokens=counts[-1], ignore_eos=True))
    while not all(done.finish_reason for done in answers):
        engine.step()
    assert [len(done.token_ids) for done in answers] == counts
    for prompt, done in zip(prompts, answers, strict=True):
        assert_greedy(smooth_folder, prompt, done.token_ids)
    assert {"score_tokens", "pick_token"} <= set(launches)
    assert "rank_tokens" not in launches


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_traffic_in_a_tiny_pool_stays_greedy(smooth_folder, device, seed, monkeypatch):
    engine = load(smooth_folder, device=device, context=96, cache_tokens=160)
    engine._runs_ahead, engine._runner.buckets, engine._scheduler.chunk_tokens = True, BUCKETS, 40
    if seed % 2 == 0:
        monkeypatch.setattr(chains, "SIZES", (4, 24))
        chain_prefills(engine)
    samplings = [{}, {"logprobs": 3}, {"frequency_penalty": 1.5}, {"presence_penalty": -1, "logprobs": 0}]
    requests = random_traffic(engine, random.Random(seed), 9, samplings, lengths=(1, 4, 12))
    assert any(done._sequence.reused % 32 for done in requests)
    for done, (prompt, options) in requests.items():
        if done.token_ids:
            assert_right(smooth_folder, prompt, done, **options)


def test_a_recomputed_request_keeps_its_penalties(smooth_folder, device):
    engine, prompts = load(smooth_folder, device=device, context=64, cache_tokens=96), prompts_of(28, 29)
    engine._runs_ahead, options = True, {"max_tokens": 9, "ignore_eos": True, "frequency_penalty": -2, "logprobs": 1}
    answers, waiting = [engine.add(prompt, **options) for prompt in prompts], []
    while engine.step():
        waiting.append(engine._usage().waiting)
    assert (waiting[0], max(waiting)) == (0, 1)
    for prompt, done in zip(prompts, answers, strict=True):
        assert len(done.token_ids) == len(done.logprobs) == 9
        assert_right(smooth_folder, prompt, done, **options)
    assert_idle(engine)


def test_a_short_turn_after_a_long_chat_runs_as_a_chain(smooth_folder, device, monkeypatch):
    engine = load(smooth_folder, device=device, context=512, cache_tokens=2048)
    monkeypatch.setattr(chains, "SIZES", (24,))
    chain_prefills(engine)
    chat, *turns = prompts_of(440, 16, 5)  # longer than a decode step leaves to one block
    engine.generate([chat], max_tokens=1)
    monkeypatch.delattr("warpsmith.ops.attention.prefill.attend")
    for turn, done in zip(
        turns, engine.generate([chat + turn for turn in turns], max_tokens=2, logprobs=5), strict=True
    ):
        assert done._sequence.reused == 440
        assert_right(smooth_folder, chat + turn, done)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_nothing_compiles_or_is_captured_after_a_warm_up(tmp_path, device, quantize, monkeypatch):
    variants, launch = set(), jit.Kernel.launch
    monkeypatch.setattr(jit.Kernel, "launch", lambda self, *a, **k: variants.add(self.variant) or launch(self, *a, **k))
    folder = write_checkpoint(tmp_path, dtype=torch.bfloat16)
    engine = load(folder, device=device, context=96, cache_tokens=2048, quantize=quantize)
    if device.type == "cpu":
        monkeypatch.setattr(chains, "SIZES", (4, 8))
        engine._runs_ahead, engine._runner.buckets, engine._runner._graphs = True, (1, 2, 4, 12), EagerGraphs()
        engine._scheduler.chunk_tokens, engine._scheduler.max_running = 80, 12
    engine._warm_up()
    warm = set(variants), set(engine._runner._graphs.captured)
    samplings = [{}, {"logprobs": 3}, {"temperature": 1.0, "top_p": 0.5, "frequency_penalty": 1}]
    random_traffic(engine, random.Random(0), 12, samplings, lengths=(1, 4, 12))
    engine.generate(prompts_of(*range(1, 12)), max_tokens=3, logprobs=1)
    assert (variants, set(engine._runner._graphs.captured)) == warm


def test_running_ahead_changes_no_token(engine):
    options = {"max_tokens": 8, "temperature": 1.0, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    answers = []
    for engine._runs_ahead in (True, False):
        engine._forget_prefixes()  # or the last token of the prompt would be rounded by other kernels
        answers += engine.generate(prompts_of(28), seed=7, ignore_eos=True, **options)
    assert answers[0].token_ids == answers[1].token_ids


def test_pages_freed_under_a_step_in_flight_are_safe_to_reuse(smooth_folder, engine):
    first, second = prompts_of(9, 20)
    aborted = engine.add(first, ignore_eos=True)
    engine.step(), engine.step()
    assert engine._ahead is not None
    engine.abort(aborted)
    [done] = engine.generate([second], max_tokens=4, ignore_eos=True)
    assert len(aborted.token_ids) == 2
    assert_greedy(smooth_folder, second, done.token_ids)


def test_logits(smooth_folder, engine):
    [tokens] = prompts_of(40)
    assert (engine.logits(tokens) - reference_logits(smooth_folder, tokens)).abs().max() < MARGIN


@pytest.mark.gpu
def test_decoding_only_replays_graphs(engine, launches):
    done = engine.add(prompts_of(20)[0], max_tokens=60, ignore_eos=True)
    engine.step()
    launched = len(launches)
    while done.finish_reason is None:
        engine.step()
    assert len(launches) == launched
    assert engine._time_decode(prompts_of(8, 9), 20) > 0
