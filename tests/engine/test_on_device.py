"""The engine over the real kernels. On a GPU these also run the graphs and the early launches."""

import random

import pytest
import torch

from tests.checkpoints import reference_logits, write_checkpoint
from tests.engine.helpers import assert_idle, load_engine, prompts_of, random_traffic
from warpsmith import jit

# BF16 moves these logits, whose deviation is 1, by a few hundredths. A wrong token lies about 3 from the top.
MARGIN = 0.15


@pytest.fixture(scope="module")
def smooth_folder(tmp_path_factory):
    """Every expert is routed to, so that no rounding can change the choice."""
    return write_checkpoint(tmp_path_factory.mktemp("smooth"), num_experts=2, dtype=torch.bfloat16)


@pytest.fixture
def engine(smooth_folder, device):
    engine = load_engine(smooth_folder, device, context=96, cache_tokens=1024, token_budget=50)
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
    for row, token, (logprob, likeliest) in zip(logprobs, done.token_ids, done.logprobs or [], strict=False):
        assert all(abs(row[other] - value) < MARGIN for other, value in [(token, logprob), *likeliest])


def test_a_batch_that_shrinks_and_grows_stays_greedy(smooth_folder, engine, launches):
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
    assert "top_logprobs" not in launches


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_traffic_in_a_tiny_pool_stays_greedy(smooth_folder, device, seed):
    engine = load_engine(smooth_folder, device, context=96, cache_tokens=160, token_budget=40, mixed=seed != 3)
    samplings = [{}, {"logprobs": 3}, {"frequency_penalty": 1.5}, {"presence_penalty": -1, "logprobs": 0}]
    requests = random_traffic(engine, random.Random(seed), 9, samplings, lengths=(1, 4, 12))
    assert any(done.sequence.reused % 32 for done in requests)
    for done, (prompt, options) in requests.items():
        if done.token_ids:
            assert_right(smooth_folder, prompt, done, **options)


def test_a_recomputed_request_keeps_its_penalties(smooth_folder, device):
    engine, prompts = load_engine(smooth_folder, device, context=64, cache_tokens=96), prompts_of(28, 29)
    options = {"max_tokens": 9, "ignore_eos": True, "frequency_penalty": -2, "logprobs": 1}
    answers, waiting = [engine.add(prompt, **options) for prompt in prompts], []
    while engine.step():
        waiting.append(engine.core.stats().waiting)
    assert (waiting[0], max(waiting)) == (0, 1)
    for prompt, done in zip(prompts, answers, strict=True):
        assert len(done.token_ids) == len(done.logprobs) == 9
        assert_right(smooth_folder, prompt, done, **options)
    assert_idle(engine)


def test_a_short_turn_after_a_long_chat_runs_in_a_graph(smooth_folder, device):
    engine = load_engine(smooth_folder, device, context=512, cache_tokens=2048)
    chat, *turns = prompts_of(440, 16, 5)  # longer than a decode step leaves to one block
    engine.generate([chat], max_tokens=1)
    for turn, done in zip(
        turns, engine.generate([chat + turn for turn in turns], max_tokens=2, logprobs=5), strict=True
    ):
        assert done.sequence.reused == 440
        assert_right(smooth_folder, chat + turn, done)
    assert any(getattr(key, "prefill_rows", 0) == 24 for key in engine.core.runner.graphs.seen)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_nothing_compiles_or_is_captured_after_a_warm_up(tmp_path, device, quantize, monkeypatch):
    variants, launch = set(), jit.Kernel.launch
    monkeypatch.setattr(jit.Kernel, "launch", lambda self, *a, **k: variants.add(self.variant) or launch(self, *a, **k))
    folder = write_checkpoint(tmp_path, dtype=torch.bfloat16)
    small = {"token_budget": 80, "max_sequences": 12, "decode_buckets": (1, 2, 4, 12)} if device.type == "cpu" else {}
    engine = load_engine(folder, device, ahead=bool(small), context=96, cache_tokens=2048, quantize=quantize, **small)
    engine.core.warm_up()
    warm = set(variants), set(engine.core.runner.graphs.seen)
    samplings = [{}, {"logprobs": 3}, {"temperature": 1.0, "top_p": 0.5, "frequency_penalty": 1}]
    random_traffic(engine, random.Random(0), 12, samplings, lengths=(1, 4, 12))
    engine.generate(prompts_of(*range(1, 12)), max_tokens=3, logprobs=1)
    assert (variants, set(engine.core.runner.graphs.seen)) == warm


def test_running_ahead_changes_no_token(smooth_folder, device):
    options = {"max_tokens": 8, "temperature": 1.0, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    answers = []
    for overlap in True, False:
        engine = load_engine(smooth_folder, device, context=96, cache_tokens=96, overlap=overlap)
        answers += engine.generate(prompts_of(28), seed=7, ignore_eos=True, **options)
    assert answers[0].token_ids == answers[1].token_ids


def test_pages_freed_under_a_step_in_flight_are_safe_to_reuse(smooth_folder, engine):
    first, second = prompts_of(9, 20)
    aborted = engine.add(first, ignore_eos=True)
    engine.step(), engine.step()
    engine.abort(aborted)
    [done] = engine.generate([second], max_tokens=4, ignore_eos=True)
    assert len(aborted.token_ids) == 2
    assert_greedy(smooth_folder, second, done.token_ids)


def test_logits(smooth_folder, engine):
    [tokens] = prompts_of(40)
    assert (engine.logits(tokens) - reference_logits(smooth_folder, tokens)).abs().max() < MARGIN


@pytest.mark.gpu
def test_short_prompts_and_decoding_replay_graphs_and_repeat_their_bits(smooth_folder, device, launches):
    engine, answers = load_engine(smooth_folder, device, ahead=False, context=512, cache_tokens=2048), []
    for _ in range(3):  # eager, captured, replayed
        engine.core.reset_cache(), launches.clear()
        talker = engine.add(prompts_of(20)[0], max_tokens=30, ignore_eos=True, logprobs=2)
        engine.step()
        [done] = engine.generate(prompts_of(300), max_tokens=40, ignore_eos=True, logprobs=2)
        answers.append((talker.logprobs, done.logprobs))
    assert answers[0] == answers[1] == answers[2]
    assert not [name for name in launches if "attention" in name]
    assert_right(smooth_folder, prompts_of(300)[0], done)
