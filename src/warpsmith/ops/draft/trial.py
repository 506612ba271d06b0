"""The self-check of proposing and accepting."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.ops.draft import reference
from warpsmith.ops.draft.layout import Plan, RoundBuffers
from warpsmith.ops.sample import Rows, Sampling

_VOCABULARY, _WIDTH, _STEPS = 40, 4, 2
_GUESS = range(5, 21)
# Each sequence's tokens, its plan, and what is drawn after each of its rows.
_CASES = (
    ([1, 5, 6], Plan(99, 2, 3, 1, _GUESS), [7, 8, 9, 1]),
    ([1, 5], Plan(99, 0, 3, 1, _GUESS), [6, 1, 8, 9]),
    ([1, 5, 2], Plan(99, 2, 3, 1, _GUESS), [0, 3, 3, 3]),
    ([1, 5], Plan(4, 0, 3, 1, _GUESS), [6, 7, 8, 9]),
    ([1, 5], Plan(99, 0, 3, 1, _GUESS, [7]), [6, 7, 8, 9]),
)


def checked(gpu: jit.Gpu, propose: Callable[..., None], accept: Callable[..., None], device: torch.device) -> jit.Gpu:
    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[Tensor]:
        count, sampling = len(_CASES) + 1, Sampling(repetition_penalty=2, presence_penalty=1)  # the last is padding
        rows = Rows.of([(tokens, sampling) for tokens, _, _ in _CASES], count, _VOCABULARY).to(inputs.device)
        buffers = RoundBuffers.zeros(count, inputs.device).view(count, _WIDTH, _STEPS)
        counts = buffers.tokens.new_zeros(count, _VOCABULARY)
        for row, (_, plan, drawn) in enumerate(_CASES):
            buffers.plans[row], buffers.drawn[row] = inputs.integers(plan.packed()), inputs.integers(drawn)
        (propose if gpu else reference.propose)(rows, buffers)
        (accept if gpu else reference.accept)(rows, counts, buffers)
        return [*buffers, *rows, counts]

    return selfcheck.passing(
        "drafts", gpu, device, lambda _: ("propose_drafts and accept_drafts",), selfcheck.against_reference(run)
    )
