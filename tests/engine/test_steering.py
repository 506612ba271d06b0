"""Masks, biases and the prompt's log-probabilities, with running ahead, chunks and preemption."""

import pytest
import torch

from tests.checkpoints import VOCABULARY, reference_logits
from tests.engine.helpers import assert_idle, load_engine, load_on_cpu, prompts_of
from tests.engine.test_recurrent import write_hybrid
from warpsmith.engine.constraint import Constraint, bitmask, narrow
from warpsmith.engine.request import new_sequence
from warpsmith.errors import ArgumentError


def following(answer):
    """The tokens that may come next. They depend on the last token, which a step that runs ahead has yet to read."""
    return range(3 + (sum(answer[-1:]) + len(answer)) % 7, VOCABULARY, 7)


class Chain(Constraint):
    def restrict(self, answer, allowed):
        narrow(allowed, bitmask(following(answer), len(allowed)))


def run(engine, prompts, *, chained=(), **options):
    core = engine.core
    sequences = [new_sequence("prompt", prompt, options, core.spec, core.context) for prompt in prompts]
    for index in chained:
        sequences[index].constraints.append(Chain())
    core.add(*sequences)
    core.step_until(lambda: all(sequence.finish_reason for sequence in sequences))
    return sequences


def assert_greedy_within_the_chain(folder, sequence):
    logits = reference_logits(folder, sequence.tokens)[sequence.prompt_length - 1 :]
    for index, token in enumerate(sequence.answer):
        allowed = following(sequence.answer[:index])
        assert token in allowed
        assert logits[index, token] >= logits[index, allowed].max() - 0.05 * logits.std()


@pytest.mark.parametrize("mixed", [True, False])
def test_masks_follow_the_tokens_through_running_ahead_and_preemption(folder, mixed):
    engine = load_on_cpu(folder, ahead=True, mixed=mixed, context=96, cache_tokens=192, token_budget=24)
    prompts, options = prompts_of(30, 9, 31, 20), {"max_tokens": 45, "ignore_eos": True}
    first, free, *rest = run(engine, prompts, chained=(0, 2, 3), **options)
    for sequence in first, *rest:
        assert_greedy_within_the_chain(folder, sequence)
    assert free.answer == load_on_cpu(folder).generate([prompts[1]], **options)[0].token_ids
    assert_idle(engine)


def test_masks_on_the_device(folder, device):
    [sequence] = run(load_engine(folder, device, context=64), prompts_of(5), chained=[0], max_tokens=4, ignore_eos=True)
    assert_greedy_within_the_chain(folder, sequence)


def test_a_bias_moves_the_choice_and_not_the_log_probabilities(folder):
    engine, [prompt] = load_on_cpu(folder, ahead=True), prompts_of(9)
    logits = reference_logits(folder, prompt)[-1]
    best, second = logits.topk(2).indices.tolist()
    [banned] = engine.generate([prompt], max_tokens=1, logit_bias={best: -100}, logprobs=1)
    assert banned.token_ids == [second]
    assert banned.logprobs[0][0] == pytest.approx(logits.log_softmax(0)[second].item(), abs=1e-3)
    assert engine.generate([prompt], max_tokens=5, logit_bias={7: 100})[0].token_ids == [7] * 5


def test_stop_token_ids_end_an_answer_but_not_before_min_tokens(folder):
    engine, options = load_on_cpu(folder, ahead=True), {"logit_bias": {7: 100}, "stop_token_ids": [7]}
    assert engine.generate(prompts_of(9), **options)[0].token_ids == [7]
    [done] = engine.generate(prompts_of(9), min_tokens=3, **options)
    assert (done.token_ids.index(7), done.finish_reason) == (3, "stop")


@pytest.mark.parametrize("hybrid", [False, True])
def test_the_prompts_log_probabilities_are_those_of_transformers_cached_or_not(folder, tmp_path, hybrid):
    folder = write_hybrid(tmp_path) if hybrid else folder
    engine = load_on_cpu(folder, ahead=True, context=200, cache_tokens=256, token_budget=150)
    prompts = prompts_of(170, 1, 2, 40)
    engine.generate(prompts, max_tokens=1)
    for prompt, sequence in zip(prompts, run(engine, prompts, max_tokens=2, prompt_logprobs=1), strict=True):
        right, scores = reference_logits(folder, prompt).log_softmax(1)[:-1], sequence.prompt_scores.read()
        found = torch.tensor([[logprob, top[0][1]] for logprob, top in scores]).reshape(-1, 2)
        wanted = torch.stack([right[range(len(right)), prompt[1:]], right.amax(1)], 1)
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {VOCABULARY: 1}},
        {"logit_bias": {"7": 1}},
        {"logit_bias": {7: float("nan")}},
        {"logit_bias": [7]},
        {"stop_token_ids": [-1]},
        {"min_tokens": 9, "max_tokens": 8},
        {"prompt_logprobs": 21},
    ],
)
def test_a_bad_option_is_named(folder, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        load_on_cpu(folder).generate([[3]], **options)
