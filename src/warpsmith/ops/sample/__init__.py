"""Choose each row's next token, with settings that lie in device memory so that one graph serves any mix."""

import functools
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.ops.checks import check_tensor
from warpsmith.ops.sample import reference, trial
from warpsmith.ops.sample.settings import (
    GROUP_TOKENS,
    MAX_ALTERNATIVES,
    NO_TOKEN,
    Drafts,
    Ranking,
    Rows,
    Sampling,
    mask_bytes,
)

__all__ = [
    "MAX_ALTERNATIVES",
    "NO_TOKEN",
    "Drafts",
    "Ranking",
    "Rows",
    "Sampling",
    "draw",
    "mask_bytes",
    "sample",
    "top_logprobs",
]

_SCORE_WARPS = 8
_SUMMARY_WORDS = 4  # Summary in gumbel.cuh


def sample(logits: torch.Tensor, rows: Rows, counts: torch.Tensor, allowed: torch.Tensor | None = None) -> None:
    """Draw from float32 `logits` [rows, vocabulary], and move `rows` on to the tokens drawn, in place.

    `counts`, int32 and shaped as `logits`, is how often each token has been drawn. Only rows with a presence or a
    frequency penalty read it and keep it up. A row whose logits are NaN, infinite or all zero draws `NO_TOKEN`, and
    becomes padding. `allowed`, laid out as `rows.seen`, has a bit for each token that a row may draw.
    """
    _run(logits, rows, counts, allowed, None)


def draw(
    logits: torch.Tensor, rows: Rows, counts: torch.Tensor, drafts: Drafts, allowed: torch.Tensor | None = None
) -> None:
    """Fill `drafts.drawn` with what `sample` would draw after each of `drafts.tokens`, and leave `rows` as they are.

    `logits` and `allowed` have a row for each of those tokens, sequence after sequence.
    """
    _run(logits, rows, counts, allowed, drafts)


def _run(
    logits: torch.Tensor, rows: Rows, counts: torch.Tensor, allowed: torch.Tensor | None, drafts: Drafts | None
) -> None:
    (count, vocabulary), width = logits.shape, drafts.tokens.shape[1] if drafts else 1
    groups = -(-vocabulary // GROUP_TOKENS)
    if logits.dtype != torch.float32 or (len(rows.seen) * width, rows.seen.shape[1]) != (count, mask_bytes(vocabulary)):
        raise ArgumentError(
            f"logits is {logits.dtype} {list(logits.shape)}; it should be float32, with the "
            f"{len(rows.seen) * width} rows and the vocabulary that rows was made for"
        )
    check_tensor("counts", counts, [len(rows.seen), vocabulary], [torch.int32], logits.device)
    if allowed is not None:
        check_tensor("allowed", allowed, [count, mask_bytes(vocabulary)], [torch.uint8], logits.device)
    gpu = jit.gpu_for(logits.device)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, _run, logits)
    if gpu is None:
        reference.run(logits, rows, counts, allowed, drafts)
    elif count:
        score, pick, pick_warps = _plan(gpu, vocabulary, groups)
        keys = logits.new_empty((count, groups, GROUP_TOKENS), dtype=torch.int32)
        summaries = logits.new_empty((count, groups, _SUMMARY_WORDS), dtype=torch.int32)
        summary = summaries, logits.new_empty((count, groups), dtype=torch.int32)
        tokens, positions, drawn = drafts or (None, rows.positions, None)
        inputs = logits.contiguous(), width, tokens, positions, rows.settings, rows.seen, counts, allowed
        score.launch((-(-groups // _SCORE_WARPS), count), 32 * _SCORE_WARPS, *inputs, keys, *summary)
        stride = 0 if drawn is None else drawn.stride(0)
        pick.launch(count, 32 * pick_warps, keys, *summary, width, positions, (*rows, counts), drawn, stride)


def top_logprobs(logits: torch.Tensor, drawn: torch.Tensor, ranking: Ranking) -> None:
    """Fill `ranking` from the `logits` that `drawn` was sampled from, before any penalty or temperature."""
    count, vocabulary = logits.shape
    gpu = jit.gpu_for(logits.device)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked_ranking(gpu, top_logprobs, logits, ranking.tokens.shape[1])
    if gpu is None:
        reference.top_logprobs(logits, drawn, ranking)
    else:
        kernel, warps = _plan_ranking(gpu, vocabulary, ranking.tokens.shape[1])
        kernel.launch(count, 32 * warps, logits.contiguous(), drawn, *ranking)


@functools.cache
def _plan(gpu: jit.Gpu, vocabulary: int, groups: int) -> tuple[jit.Kernel, jit.Kernel, int]:
    folder = Path(__file__).parent
    pick_warps = min(32, -(-groups // 4))  # a pass is bound by latency, so as many as have work
    return (
        gpu.kernel(folder / "score_tokens.cu", VOCABULARY=vocabulary, WARPS=_SCORE_WARPS),
        gpu.kernel(folder / "pick_token.cu", VOCABULARY=vocabulary, WARPS=pick_warps),
        pick_warps,
    )


@functools.cache
def _plan_ranking(gpu: jit.Gpu, vocabulary: int, alternatives: int) -> tuple[jit.Kernel, int]:
    source, warps = Path(__file__).with_name("top_logprobs.cu"), min(32, -(-vocabulary // GROUP_TOKENS))
    return gpu.kernel(source, VOCABULARY=vocabulary, ALTERNATIVES=alternatives, WARPS=warps), warps
