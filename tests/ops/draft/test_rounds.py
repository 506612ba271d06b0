"""Proposing, drawing after drafts, and accepting: the kernels against the references, and both against `sample`."""

import random

import torch

from tests.ops.compare import normal
from warpsmith.ops import draft
from warpsmith.ops.draft import Outcome, Plan, RoundBuffers, reference
from warpsmith.ops.sample import NO_TOKEN, Rows, Sampling, draw, sample

VOCABULARY = 150


def test_random_rounds_match_the_reference(device):
    generator, count = random.Random(0), 70

    def tokens(length):
        return [generator.randrange(2) for _ in range(length)]

    histories = [
        (tokens(generator.randint(1, 12)), Sampling(repetition_penalty=2, presence_penalty=1)) for _ in range(65)
    ]
    plans = [
        Plan(generator.randint(2, 20), *generator.choices(range(8), k=3), tokens(16), generator.choice([[], [], [1]]))
        for _ in range(count)
    ]
    drawn = torch.tensor(generator.choices([0, 1, NO_TOKEN], [20, 9, 1], k=count * 6)).view(count, 6)
    results = []
    for ops, where in (draft, device), (reference, torch.device("cpu")):
        rows, buffers = (
            Rows.of(histories, count, VOCABULARY).to(where),
            RoundBuffers.zeros(count, where).view(count, 6, 3),
        )
        counts = buffers.plans.new_zeros(count, VOCABULARY)
        buffers.plans.copy_(torch.tensor([plan.packed() for plan in plans])), buffers.drawn.copy_(drawn)
        ops.propose(rows, buffers)
        proposed = buffers.positions.tolist()
        ops.accept(rows, counts, buffers)
        results.append([proposed, *(tensor.tolist() for tensor in (*buffers, *rows, counts))])
    assert results[0] == results[1]
    assert {len(Outcome.unpack(row).tokens) for row in buffers.outcomes.tolist()} >= {1, 2, 3, 4}


def test_a_round_of_right_drafts_leaves_rows_as_single_steps_do(device):
    samplings = [
        Sampling(repetition_penalty=1.5),
        Sampling(frequency_penalty=0.7, presence_penalty=0.2),
        Sampling(0.3, top_k=4, repetition_penalty=1.2, frequency_penalty=1, seed=5),
    ]
    histories, width = [([3, 4], each) for each in samplings], 8
    logits = (normal(3, 1, VOCABULARY) + normal(3, width, VOCABULARY, deviation=0.01, seed=1)).float().to(device)
    stepped, rows = (Rows.of(histories, 3, VOCABULARY).to(device) for _ in range(2))
    stepped_counts, counts = torch.zeros(2, 3, VOCABULARY, dtype=torch.int32, device=device)
    steps = [sample(logits[:, step], stepped, stepped_counts) or stepped.tokens.tolist() for step in range(width)]
    answers = torch.tensor(steps).T.tolist()
    assert all(len(set(answer)) > 2 for answer in answers)  # the penalties matter

    buffers = RoundBuffers.zeros(3, device).view(3, width, 0)
    buffers.plans.copy_(torch.tensor([Plan(99, 0, 7, 1, [4, *answer]).packed() for answer in answers]))
    draft.propose(rows, buffers)
    draw(logits.flatten(0, 1), rows, counts, buffers.drafts)
    draft.accept(rows, counts, buffers)
    assert [Outcome.unpack(row) for row in buffers.outcomes.tolist()] == [Outcome(answer, 7) for answer in answers]
    assert all(map(torch.equal, (*rows, counts), (*stepped, stepped_counts)))
