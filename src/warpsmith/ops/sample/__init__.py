"""Choose each row's next token, with settings that lie in device memory so that one graph serves any mix."""

import functools
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.ops.sample import reference
from warpsmith.ops.sample.settings import GROUP_TOKENS, Rows, Sampling

__all__ = ["Rows", "Sampling", "sample"]

_SCORE_WARPS = 8
_SUMMARY_WORDS = 4  # Summary in race.cuh


def sample(logits: torch.Tensor, rows: Rows) -> None:
    """Draw from float32 `logits` [rows, vocabulary], and move `rows` on to the tokens drawn, in place."""
    count, vocabulary = logits.shape
    groups = -(-vocabulary // GROUP_TOKENS)
    if logits.dtype != torch.float32 or rows.seen.shape != (count, groups * GROUP_TOKENS // 8):
        raise ArgumentError(
            f"logits is {logits.dtype} {list(logits.shape)}; it should be float32, with the "
            f"{len(rows.seen)} rows and the vocabulary that rows was made for"
        )
    gpu = jit.gpu_for(logits.device)
    if gpu is None:
        reference.sample(logits, rows)
    elif count:
        score, pick, pick_warps = _plan(gpu, vocabulary, groups)
        keys = logits.new_empty((count, groups, GROUP_TOKENS), dtype=torch.int32)
        summaries = logits.new_empty((count, groups, _SUMMARY_WORDS), dtype=torch.int32)
        tokens, positions, settings, seen = rows
        grid = (-(-groups // _SCORE_WARPS), count)
        score.launch(grid, 32 * _SCORE_WARPS, logits.contiguous(), positions, settings, seen, keys, summaries)
        pick.launch(count, 32 * pick_warps, keys, summaries, settings, tokens, positions, seen)


@functools.cache
def _plan(gpu: jit.Gpu, vocabulary: int, groups: int) -> tuple[jit.Kernel, jit.Kernel, int]:
    folder = Path(__file__).parent
    pick_warps = min(32, -(-groups // 4))  # a pass is bound by latency, so as many as have work
    return (
        gpu.kernel(folder / "score_tokens.cu", VOCABULARY=vocabulary, WARPS=_SCORE_WARPS),
        gpu.kernel(folder / "pick_token.cu", VOCABULARY=vocabulary, WARPS=pick_warps),
        pick_warps,
    )
