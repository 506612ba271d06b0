import math
import random

import pytest
import torch
import transformers

from warpsmith.errors import ArgumentError
from warpsmith.ops.sample import NO_TOKEN, Ranking, Rows, Sampling, reference, sample, top_logprobs
from warpsmith.ops.sample.settings import Settings

CPU = torch.device("cpu")
MIXES = [
    {},
    {"repetition_penalty": 1.8},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 3.0, "top_k": 5},
    {"temperature": 2.0, "top_k": 450},
    {"temperature": 1.0, "top_k": 10**12},
    {"temperature": 1.5, "top_p": 0.5},
    {"temperature": 4.0, "top_p": 0.02},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 2.0, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 60, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 0.7},
]
COUNTED_MIXES = [
    {"presence_penalty": 2.0},
    {"frequency_penalty": 0.6, "repetition_penalty": 1.1},
    {"temperature": 0.5, "top_k": 9, "presence_penalty": 1.5, "frequency_penalty": -0.9},
]


def no_counts(logits, device=CPU):
    return torch.zeros(logits.shape, dtype=torch.int32, device=device)


def normal(*shape, seed=0):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def draw(logits, samplings, device=CPU, history=(0,)):
    rows = Rows.of([(history, sampling) for sampling in samplings], *logits.shape).to(device)
    sample(logits.to(device), rows, no_counts(logits, device))
    return rows.tokens.tolist()


def transformers_scores(logits, history, mix):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(mix.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(mix.get("temperature", 1.0)),
            transformers.TopKLogitsWarper(mix.get("top_k", len(logits))),
            transformers.TopPLogitsWarper(mix.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(mix.get("min_p", 0.0)),
        ]
    )
    return processors(torch.tensor([history]), logits[None].clone())[0]


@pytest.mark.parametrize("mix", MIXES, ids=str)
def test_reference_keeps_what_transformers_keeps(mix):
    logits = normal(1003)
    history = [*logits.topk(3).indices.tolist(), int(logits.argmin()), 7, 7]
    rows = Rows.of([(history, Sampling(**mix))], 1, 1003)
    settings = Settings.unpack(rows.settings[0].tolist())
    scores = reference.score(logits, rows.seen[0], no_counts(logits), settings)
    kept = reference.survivors(scores, settings)
    expected = transformers_scores(logits, history, mix)
    assert kept.tolist() == expected.isfinite().nonzero().flatten().tolist()
    torch.testing.assert_close(scores[kept], expected[kept])


@pytest.mark.parametrize(("vocabulary", "steps"), [(5, 4), (1003, 8), (49_155, 1), (151_936, 1)])
def test_kernels_follow_the_reference_for_any_mix(device, vocabulary, steps):
    generator = random.Random(vocabulary)
    logits = normal(len(MIXES + COUNTED_MIXES) + 1, vocabulary)
    sequences = [
        (logits[row].topk(1 + row % 4).indices.tolist(), Sampling(**mix, seed=generator.getrandbits(64)))
        for row, mix in enumerate(MIXES + COUNTED_MIXES)
    ]
    expected, rows = (Rows.of(sequences, *logits.shape).to(place) for place in (CPU, device))
    expected_counts = (logits > logits.amax(1, keepdim=True) - 1).int() * 2  # also in rows that must ignore them
    counts = expected_counts.to(device, copy=True)
    for _ in range(steps):
        reference.run(logits, expected, expected_counts, None, None)
        sample(logits.to(device), rows, counts)
        assert torch.equal(counts.cpu(), expected_counts)
        for name, ours, theirs in zip(Rows._fields, rows, expected, strict=True):
            assert torch.equal(ours.cpu(), theirs), name
    assert rows.positions[-1] == -1


def test_presence_is_paid_once_and_frequency_each_time():
    logits, counts = torch.tensor([1.0, 1.0, 1.0, -1.0]), torch.tensor([0, 1, 3, 2], dtype=torch.int32)
    rows = Rows.of([([0], Sampling(presence_penalty=0.5, frequency_penalty=0.25))], 1, 4)
    scores = reference.score(logits, rows.seen[0], counts, Settings.unpack(rows.settings[0].tolist()))
    assert scores.tolist() == [1.0, 0.25, -0.25, -2.0]


@pytest.mark.parametrize("vocabulary", [5, 1003, 151_936])
def test_ranking_kernel_follows_the_reference(device, vocabulary):
    logits = normal(5, vocabulary)
    logits[1] = logits[1].round()  # ties
    logits[2, :40] += 30  # all of the likeliest in one group
    logits[3, 1:] = -math.inf
    logits[4, :3] = torch.tensor([math.nan, -math.inf, math.inf])
    drawn = torch.tensor([4, 0, vocabulary - 1, 2, 0], dtype=torch.int32)
    expected, ranking = (Ranking.empty(5, vocabulary, place) for place in (CPU, device))
    reference.top_logprobs(logits, drawn, expected)
    top_logprobs(logits.to(device), drawn.to(device), ranking)
    assert torch.equal(ranking.tokens.cpu(), expected.tokens)
    assert expected.logprobs.isfinite().all()
    torch.testing.assert_close(ranking.logprobs.cpu(), expected.logprobs)


def test_equal_scores_pass_a_filter_together(device):
    logits = normal(1003).round().expand(2 * len(MIXES), -1)
    samplings = [Sampling(**mix, seed=seed) for seed, mix in enumerate(2 * MIXES)]
    expected = Rows.of([([0], sampling) for sampling in samplings], *logits.shape)
    reference.run(logits, expected, no_counts(logits), None, None)
    assert draw(logits, samplings, device) == expected.tokens.tolist()


def check_extremes(device):
    logits = torch.zeros(3, 1003)
    logits[0, [900, 133, 260]] = 1
    logits[1, :4] = torch.tensor([-3e38, -1, -0.0, 0.0])
    logits[2, 1002] = 3e38
    assert draw(logits, [Sampling()] * 3, device) == [133, 2, 1002]

    samplings = [Sampling(**mix) for mix in MIXES]
    assert set(draw(torch.zeros(len(MIXES), 1003), samplings, device)) == {NO_TOKEN}
    for value in (math.nan, -math.inf, math.inf):
        logits = normal(len(MIXES), 1003)
        sound = draw(logits, samplings, device)
        logits[1::2, 1002] = value
        expected = [NO_TOKEN if row % 2 else token for row, token in enumerate(sound)]
        assert draw(logits, samplings, device) == expected


def test_ties_and_non_finite_logits_in_the_reference():
    check_extremes(CPU)


def test_ties_and_non_finite_logits_in_the_kernels(device):
    check_extremes(device)


def assert_distributed_as(tokens, scores):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(scores))
    expected = len(tokens) * scores.softmax(0)
    possible = expected > 0
    assert counts[~possible].sum() == 0
    chi_squared = ((counts - expected) ** 2 / expected)[possible].sum()
    freedom = int(possible.sum()) - 1
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("mix", [{"temperature": 3.0}, {"temperature": 2.0, "top_k": 9, "top_p": 0.8}])
def test_draws_over_seeds_have_the_right_distribution(device, mix):
    logits = normal(24)
    tokens = draw(logits.expand(2000, -1), [Sampling(**mix, seed=seed) for seed in range(2000)], device)
    assert_distributed_as(tokens, transformers_scores(logits, [0], mix))


def test_draws_over_positions_have_the_right_distribution():
    logits = normal(24)
    rows = Rows.of([([0], Sampling(temperature=3.0))] * 2000, 2000, 24)
    rows.positions.copy_(torch.arange(2000))
    sample(logits.expand(2000, -1), rows, no_counts(logits.expand(2000, -1)))
    assert_distributed_as(rows.tokens.tolist(), logits / 3)


def test_a_vanishing_temperature_is_greedy():
    logits = normal(1, 300)
    assert draw(logits, [Sampling(temperature=1e-42)]) == [int(logits.argmax())]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("repetition_penalty", math.inf),
        ("presence_penalty", 2.5),
        ("frequency_penalty", math.nan),
        ("seed", 2**64),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ArgumentError, match=f"{name} is {value!r}; it should be"):
        Sampling(**{name: value})


def test_a_seed_too_long_to_print_is_named():
    with pytest.raises(ArgumentError, match="seed is a huge number"):
        Sampling(seed=10**5000)


def test_logits_must_match_the_rows():
    with pytest.raises(ArgumentError, match=r"logits is torch.float32 \[2, 300\]"):
        sample(torch.zeros(2, 300), Rows.of([], 3, 300), no_counts(torch.zeros(2, 300)))


@pytest.mark.parametrize("kept", [1, 3, 200])
def test_a_mask_is_as_if_the_other_tokens_were_out_of_reach(device, kept):
    samplings = [Sampling(**mix, seed=seed) for seed, mix in enumerate([*MIXES, {"temperature": 1e25}])]
    logits = normal(len(samplings), 500)
    bits = normal(len(samplings), 512, seed=1)[:, :500].argsort(1) < kept
    allowed = torch.nn.functional.pad(bits, (0, 12)).view(len(samplings), 64, 8) << torch.arange(8)
    rows = Rows.of([((0,), sampling) for sampling in samplings], *logits.shape).to(device)
    sample(logits.to(device), rows, no_counts(logits, device), allowed.sum(2).to(device, torch.uint8))
    assert rows.tokens.tolist() == draw(logits.where(bits, -1e35), samplings)
    assert bits[range(len(samplings)), rows.tokens.tolist()].all()
