"""What `auto` chooses at full size, against simulated acceptance. No weight is loaded."""

import json
import random

import pytest
import torch

import warpsmith as ws
from tests.checkpoints import VOCABULARY, write_checkpoint
from tests.emulator import HOPPER_EMULATOR
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine.config import DECODE_BUCKETS, EngineConfig
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.engine.speculate.lookup import Lookup
from warpsmith.engine.speculate.mtp import MtpDrafter
from warpsmith.engine.speculate.options import Speculation
from warpsmith.engine.speculate.policy import Policy, Shape
from warpsmith.errors import ArgumentError
from warpsmith.jit.devices import standing_in
from warpsmith.model import OffloadPlan, cache_specs, plan_load
from warpsmith.ops.draft import Outcome
from warpsmith.ops.sample import Sampling

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def policy_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    (folder / "config.json").write_text(json.dumps(MODELS["qwen3.5-35b"]))
    checkpoint = open_checkpoint(folder, random_weights=True)

    def policy(head=True, offloaded=False):
        with standing_in(HOPPER_EMULATOR, CPU):
            plan = plan_load(checkpoint, CPU, "IQ4_XS")
            drafter = MtpDrafter(plan, CPU, "IQ4_XS", plan.dtype, checkpoint.find_head()) if head else None
            offload = OffloadPlan.of(plan) if offloaded else None
            costs = PassCosts.of(plan, cache_specs(plan.spec, plan.dtype, plan.dtype), CPU, offload)
        return Policy(Speculation(), costs, drafter, EngineConfig(decode_buckets=DECODE_BUCKETS))

    return policy


def simulate(policy, texts, prompt_length, acceptance=lambda position: 0.0):
    """The speed relative to plain steps by the policy's own costs, and each step's shape, until a text is used up."""
    generator, count, shapes, cost = random.Random(0), len(texts), [], 0.0
    sequences = [Sequence(text[:prompt_length], prompt_length, len(text), frozenset(), Sampling()) for text in texts]
    while not any(sequence.finish_reason for sequence in sequences):
        for sequence in sequences:
            sequence.cached = len(sequence.tokens)
        round, drafts = policy.plan(sequences), 0
        for sequence, text in zip(sequences, texts, strict=True):
            at, accepted = len(sequence.tokens), 0
            if round:
                plan = round.plans[sequence]
                drafts += (drafted := plan.guess_drafts or plan.model_drafts)
                while accepted < drafted and (
                    plan.guess[1 + accepted] == text[at + accepted]
                    if plan.guess_drafts
                    else generator.random() < acceptance(at)
                ):
                    accepted += 1
                policy.observe(sequence, Outcome(text[at : at + accepted + 1], drafted, not plan.guess_drafts))
            sequence.tokens += text[at : at + accepted + 1]
        shapes.append(round.shape if round else Shape(0, 0))
        cost += policy.cost(shapes[-1], count, 0, drafts)
    tokens = sum(len(sequence.answer) for sequence in sequences)
    return tokens / count * policy.cost(Shape(0, 0), count, 0, 0) / cost, shapes


def noise(length, seed=0, vocabulary=10**6):
    return random.Random(seed).choices(range(vocabulary), k=length)


@pytest.mark.parametrize("batch", [1, 32])
def test_drafts_that_are_never_right_cost_little(policy_for, batch):
    texts = [noise(400, seed, vocabulary=300) for seed in range(batch)]  # with many short matches
    assert simulate(policy_for(), texts, 100)[0] > 0.98
    assert simulate(policy_for(head=False), texts, 100)[0] > 0.99


def test_the_depth_follows_the_acceptance_down_and_up_again(policy_for):
    speed, shapes = simulate(policy_for(), [noise(1500)], 1, lambda position: 0.0 if 300 < position < 700 else 0.85)
    assert shapes[40] == shapes[-40] == Shape(3, 3)
    assert shapes[150:450].count(Shape(0, 0)) > 290
    assert speed > 1.15


def test_a_long_match_goes_deeper_than_the_head(policy_for):
    file = noise(300)
    speed, shapes = simulate(policy_for(), [file + file[:150] + noise(3, 1) + file[152:]], 300, lambda _: 0.7)
    assert sum(shape.depth == 7 for shape in shapes) > 0.7 * len(shapes)
    assert speed > 2


def test_offloaded_experts_make_drafts_dear_and_a_full_batch_has_none(policy_for):
    resident, offloaded = (
        simulate(policy_for(offloaded=each), [noise(300)], 1, lambda _: 0.7) for each in (False, True)
    )
    assert resident[0] > 1.1
    assert offloaded[0] > 0.97
    assert offloaded[1].count(Shape(0, 0)) > 200
    assert set(simulate(policy_for(), [noise(9)] * 65, 1, lambda _: 1.0)[1]) == {Shape(0, 0)}


def test_lookup_finds_the_longest_suffix_and_of_equals_the_latest():
    generator = random.Random(0)
    for _ in range(40):
        text = generator.choices(range(3), k=40)
        lookup = Lookup(text[:1])
        for stop in sorted(generator.sample(range(2, 41), generator.choice([2, 12]))):
            lookup.update(tokens := text[:stop])
            matches = [
                (n, end) for end in range(1, stop) for n in range(1, end + 1) if tokens[end - n : end] == tokens[-n:]
            ]
            assert lookup.length == max(matches, default=(0,))[0]
            if matches:
                end = max(matches)[1]
                assert lookup.guess(6) == [tokens[-1], *tokens[end:] * 5][:6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "eagle"}, "speculate is 'eagle'; it should be one of auto, off, lookup, mtp, model"),
        ({"speculate": True}, "speculate is True"),
        *(
            ({"drafts": drafts}, "drafts is .*; it should be None or an integer from 1 to 7")
            for drafts in (0, 8, 2.0, True)
        ),
        ({"speculate": "off", "drafts": 2}, "drafts is 2; with speculate off"),
        ({"speculate": "model"}, "draft_model should name a smaller model"),
        ({"speculate": "lookup", "draft_model": "a/b"}, "with a draft_model it should be auto or model"),
        ({"draft_model": 3}, "draft_model is 3"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(options, message):
    with pytest.raises(ArgumentError, match=message):
        ws.load("no/such-model", **options)


def test_a_draft_model_may_pad_the_vocabulary_otherwise_but_not_have_another(folder, tmp_path):
    options = {"max_tokens": 12, "temperature": 9.0, "seed": 0, "ignore_eos": True}
    [expected] = ws.load(folder, device="cpu", speculate="off").generate([[VOCABULARY - 1] * 2], **options)
    for size in VOCABULARY - 8, VOCABULARY + 8:
        draft = write_checkpoint(tmp_path / str(size), "llama", vocab_size=size)
        [done] = ws.load(folder, device="cpu", draft_model=draft, drafts=2).generate([[VOCABULARY - 1] * 2], **options)
        assert done.token_ids == expected.token_ids
        assert done.accepted_tokens > 0

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"], "b": tokenizer["model"]["vocab"]["a"]}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    for other, message in [
        (draft, r"draft_model's token \d+ is b'b'; it should be b'a'"),
        (write_checkpoint(tmp_path / "large", "llama", vocab_size=2000), "draft_model has 2,000 tokens"),
        (write_checkpoint(tmp_path / "hybrid", "qwen3_5_text"), "draft_model has recurrent layers"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ws.load(folder, device="cpu", draft_model=other)
