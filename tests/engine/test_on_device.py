"""The engine over the real kernels. On a GPU these also run the graphs and the early launches."""

import pytest
import torch

from tests.checkpoints import reference_logits, write_checkpoint
from tests.engine.helpers import assert_idle, prompts_of
from warpsmith.engine import load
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


def test_a_batch_that_shrinks_and_grows_stays_greedy(smooth_folder, engine, launches):
    engine._scheduler.chunk_tokens = 50
    prompts = prompts_of(1, 30, 31, 62, 3, 4, 5, 6, 7, 8, 29)
    counts = [9, 8, 8, 6, 3, 3, 3, 3, 2, 3, 5]
    answers = [
        engine.add(p, max_tokens=n, ignore_eos=True) for p, n in zip(prompts[:-1], counts, strict=False)
    ]
    while len(answers[0].token_ids) < 4:
        engine.step()
    answers.append(engine.add(prompts[-1], max_tokens=counts[-1], ignore_eos=True))
    while not all(done.finish_reason for done in answers):
        engine.step()
    assert [len(done.token_ids) for done in answers] == counts
    for prompt, done in zip(prompts, answers, strict=True):
        assert_greedy(smooth_folder, prompt, done.token_ids)
    assert {"score_tokens", "pick_token"} <= set(launches)


def test_running_ahead_changes_no_token(engine):
    options = {"max_tokens": 8, "temperature": 1.0, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    answers = []
    for engine._runs_ahead in (True, False):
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
