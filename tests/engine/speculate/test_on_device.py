"""Rounds over the real kernels. On a GPU these also capture and replay the graphs."""

import random

import pytest
import torch

from tests.checkpoints import write_checkpoint
from tests.engine.helpers import load_engine, prompts_of, random_traffic
from tests.engine.speculate.test_mtp import assert_as_transformers, draft_logits
from tests.engine.test_offload import SIZES, cap_for
from tests.engine.test_on_device import MARGIN, assert_right
from tests.mtp import add_head
from warpsmith import jit
from warpsmith.engine import memory_plan

# Every expert is routed to, so that no rounding can change the choice.
SMOOTH = {
    "qwen3_5_moe_text": {"num_experts": 2},
    "deepseek_v3": {"n_routed_experts": 2, "n_group": 1, "topk_group": 1},
    "gpt_oss": {"num_local_experts": 2},
}
# With a negative penalty an answer repeats itself, and the drafters, which share the penalty, are often right.
SAMPLINGS = [{"frequency_penalty": -0.5}, {"frequency_penalty": -2, "logprobs": 2}, {"presence_penalty": -2}]


def write_smooth(folder, family):
    write_checkpoint(folder, family, dtype=torch.bfloat16, **SMOOTH[family])
    return folder if family == "gpt_oss" else add_head(folder)


@pytest.mark.parametrize(
    ("family", "speculate"),
    [
        pytest.param("qwen3_5_moe_text", "auto", marks=pytest.mark.slow),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in [("deepseek_v3", "mtp"), ("gpt_oss", "model")]),
    ],
)
def test_random_traffic_stays_greedy(tmp_path, device, launches, family, speculate):
    folder, requests = write_smooth(tmp_path, family), 20 if device.type == "cuda" else 2
    options = {"speculate": speculate, "drafts": 3, "draft_model": folder if speculate == "model" else None}
    engine = load_engine(folder, device, context=64, cache_tokens=256, token_budget=40, **options)
    answers = random_traffic(engine, random.Random(1), requests, SAMPLINGS, lengths=(14,), longest_prompt=28)
    for done, (prompt, options) in answers.items():
        if done.token_ids:
            assert_right(folder, prompt, done, **options)
    assert sum(done.accepted_tokens for done in answers) > 0
    assert {"propose_drafts", "accept_drafts"} <= set(launches)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_the_heads_logits(tmp_path, device, monkeypatch, family):
    folder = write_smooth(tmp_path, family)
    engine = load_engine(folder, device, context=64, speculate="mtp", drafts=2, token_budget=20)
    monkeypatch.setattr(engine.core.runner.graphs, "run", lambda key, work: work())  # a replay would record nothing
    assert_as_transformers(folder, draft_logits(engine, *prompts_of(30), monkeypatch, max_tokens=7), 2 * MARGIN)


@pytest.mark.slow
def test_offloaded_experts_change_no_bit_and_leave_out_a_head_that_nobody_asked_for(tmp_path, device, monkeypatch):
    monkeypatch.setitem(memory_plan.GRAPH_LAYER_BYTES, "cuda", 0)  # they would outweigh this model's experts
    folder, results = (
        add_head(write_checkpoint(tmp_path, "qwen3_5_moe_text", dtype=torch.bfloat16, num_hidden_layers=4)),
        [],
    )
    cap = cap_for(folder, device, 0.3)
    assert load_engine(folder, device, cap=cap, speculate="auto", **SIZES).core.runner.drafter is None
    for limit in None, cap:
        engine = load_engine(folder, device, cap=limit, speculate="lookup", drafts=3, **SIZES)
        [done] = engine.generate(prompts_of(5), max_tokens=14, ignore_eos=True, **SAMPLINGS[1])
        assert bool(engine.core.runner.decoder.pools) == bool(limit)
        results.append((done.token_ids, done.logprobs, done.accepted_tokens))
    assert results[0] == results[1]
    assert done.accepted_tokens > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "speculate"), [("qwen3_5_moe_text", "auto"), ("deepseek_v3", "mtp"), ("gpt_oss", "model")]
)
def test_after_a_warm_up_rounds_replay_graphs_and_repeat_their_bits(tmp_path, device, monkeypatch, family, speculate):
    folder, variants, launch = write_smooth(tmp_path, family), [], jit.Kernel.launch
    monkeypatch.setattr(
        jit.Kernel, "launch", lambda self, *a, **k: variants.append(self.variant) or launch(self, *a, **k)
    )
    options = {"speculate": speculate, "drafts": 3, "draft_model": folder if speculate == "model" else None}
    engine = load_engine(folder, device, context=512, cache_tokens=4096, max_sequences=8, **options)
    engine.core.warm_up()
    warm, prompts, answers = (set(variants), set(engine.core.runner.graphs.seen)), prompts_of(5, 9, 3), []
    variants.clear()
    for sampling in SAMPLINGS[:2] * 2:
        engine.core.reset_cache()
        completions = engine.generate(prompts, max_tokens=60, ignore_eos=True, **sampling)
        answers.append([(done.token_ids, done.logprobs, done.accepted_tokens) for done in completions])
        for prompt, done in zip(prompts, completions, strict=True):
            assert_right(folder, prompt, done, **sampling)
            assert done.accepted_tokens > 0
    assert answers[:2] == answers[2:]
    assert set(variants) <= warm[0]
    assert set(engine.core.runner.graphs.seen) == warm[1]
    assert not [variant for variant in variants if variant.name in ("propose_drafts", "decode_attention", "delta_step")]
