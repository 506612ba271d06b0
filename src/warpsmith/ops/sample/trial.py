"""The self-checks of sampling and of log-probabilities."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Inputs
from warpsmith.ops.sample import reference
from warpsmith.ops.sample.settings import Drafts, Ranking, Rows, Sampling

_SETTINGS = (
    Sampling(),
    Sampling(repetition_penalty=3.0),
    Sampling(presence_penalty=2.0, frequency_penalty=1.0),
    *(Sampling(1.5, seed=seed) for seed in (1, 2)),
    *(Sampling(4.0, top_k=5, seed=seed) for seed in (3, 4)),
    *(Sampling(2.0, top_p=0.3, seed=seed) for seed in (5, 6)),
    *(Sampling(2.0, min_p=0.5, seed=seed) for seed in (7, 8)),
)


def checked(gpu: jit.Gpu, launch: Callable[..., None], logits: Tensor) -> jit.Gpu:
    vocabulary = logits.shape[1]

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
        count = len(_SETTINGS) + 1  # the last row is padding
        scores = inputs.normal(count, vocabulary, deviation=2.0)
        best = scores.cpu().argmax(1).tolist()  # each row has seen its best token, so that the penalties matter
        histories = [([best[row]] * (row + 1), settings) for row, settings in enumerate(_SETTINGS)]
        rows, counts = Rows.of(histories, count, vocabulary), torch.zeros(count, vocabulary, dtype=torch.int32)
        counts[range(count), best] = 1
        rows, counts = rows.to(inputs.device), counts.to(inputs.device)
        allowed = torch.full_like(rows.seen, 0xFF)
        allowed[3::2] = 0b10010011
        op = launch if gpu else reference.run
        op(scores, rows, counts, allowed, None)

        # The same rows again, as one sequence with penalties, in which each row's draft is its own best token.
        positions = inputs.integers([*range(count - 1), -1])[None]
        drafts = Drafts(inputs.integers(best)[None], positions, inputs.integers([0] * count))
        op(scores, rows.view(slice(2, 3)), counts[2:3], None, drafts)
        return [drafts.drawn, rows.tokens[:-1], rows.positions, rows.seen, counts]

    key = "score_tokens and pick_token", vocabulary
    return selfcheck.passing("sampling", gpu, logits.device, lambda _: key, selfcheck.against_reference(run))


def checked_ranking(
    gpu: jit.Gpu, top_logprobs: Callable[[Tensor, Tensor, Ranking], None], logits: Tensor, alternatives: int
) -> jit.Gpu:
    vocabulary, rows = logits.shape[1], 3

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> Ranking:
        ranking = Ranking(inputs.normal(rows, 1 + alternatives), inputs.choices(rows, alternatives, vocabulary))
        scores, drawn = inputs.normal(rows, vocabulary, deviation=2.0), inputs.choices(rows, 1, vocabulary).flatten()
        (top_logprobs if gpu else reference.top_logprobs)(scores, drawn, ranking)
        return ranking

    key = "top_logprobs", vocabulary, alternatives
    return selfcheck.passing("top_logprobs", gpu, logits.device, lambda _: key, selfcheck.against_reference(run))
