"""The two ends of a round of speculation: `propose` lays out the drafts, and `accept` keeps those that were drawn.

The host writes a round's plan before it knows where the previous round ended, so all that depends on that is here.
"""

import functools
from pathlib import Path

from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.batch import MAX_DRAFTS
from warpsmith.ops.draft import reference, trial
from warpsmith.ops.draft.layout import END_TOKENS, GUESS_TOKENS, Outcome, Plan, RoundBuffers
from warpsmith.ops.sample import Rows

__all__ = ["END_TOKENS", "GUESS_TOKENS", "Outcome", "Plan", "RoundBuffers", "accept", "propose"]


def propose(rows: Rows, buffers: RoundBuffers) -> None:
    """Fills in each sequence's last token, all positions, and the drafts that come from its plan's guess."""
    if (gpu := _gpu_for(rows)) is None:
        return reference.propose(rows, buffers)
    count, width = buffers.tokens.shape
    arguments = rows.tokens, rows.positions, _argument(buffers), count, width, len(buffers.model_positions)
    return _kernel(gpu, "propose_drafts.cu").launch(ceil_div(count, WARP), WARP, *arguments)


def accept(rows: Rows, counts: Tensor, buffers: RoundBuffers) -> None:
    """Moves `rows` on by the drafts that equal what was drawn before them, and by the token drawn after the last.

    It completes the outcomes, and makes padding of the positions of rejected drafts. `counts` is as for `sample`.
    """
    if (gpu := _gpu_for(rows)) is None:
        return reference.accept(rows, counts, buffers)
    count, width = buffers.tokens.shape
    arguments = (*rows, counts), _argument(buffers), count, width, counts.shape[1]
    return _kernel(gpu, "accept_drafts.cu").launch(ceil_div(count, WARP), WARP, *arguments)


def _gpu_for(rows: Rows) -> jit.Gpu | None:
    gpu = jit.gpu_for(rows.tokens.device)
    return gpu if gpu is None or gpu.verified else trial.checked(gpu, propose, accept, rows.tokens.device)


def _argument(buffers: RoundBuffers) -> tuple[Tensor | None, ...]:
    return tuple(tensor if tensor.numel() else None for tensor in buffers)


@functools.cache
def _kernel(gpu: jit.Gpu, name: str) -> jit.Kernel:
    sizes = {"MAX_DRAFTS": MAX_DRAFTS, "GUESS_TOKENS": GUESS_TOKENS, "END_TOKENS": END_TOKENS}
    return gpu.kernel(Path(__file__).with_name(name), **sizes)
