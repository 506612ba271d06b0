"""The input of a multi-token prediction (MTP) head: a token's embedding beside the hidden state of the token before."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import WARP
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.checks import kernels_for, packed
from warpsmith.ops.norm import Norm

WARPS = 8


class InputNorms(NamedTuple):
    """All three have one epsilon."""

    embedding: Norm
    final: Norm | None  # of whatever made the hidden state
    hidden: Norm  # with a weight for each residual stream

    @property
    def sizes(self) -> tuple[int, int, bool]:
        """The number of streams, the width of each, and whether there is a final norm."""
        width = len(self.embedding.weight)
        return len(self.hidden.weight) // width, width, self.final is not None


def mtp_inputs(
    embedded: Tensor,
    hidden: Tensor | None,
    carry: Tensor | None,
    norms: InputNorms,
    batch: ForwardBatch,
    dtype: torch.dtype,
) -> Tensor:
    """[norms.embedding(embedded), norms.hidden(norms.final(previous))] in `dtype`, from float32 [tokens, width].

    Without `carry`, `previous` is `hidden`. With it, `previous` is `hidden` moved down by a row, and a sequence's first
    row takes it from `carry`, float32 [pages, width], which has the hidden state of the last token in each page. Given
    `hidden`, this keeps `carry` so. It is zero at position 0 and for padding.

    Several residual streams lie side by side in a row, and each gives a pair.
    """
    gpu, output = kernels_for(embedded, dtype), embedded.new_empty(len(embedded), 2 * embedded.shape[1], dtype=dtype)
    if gpu is not None and not gpu.verified:
        gpu = _checked(gpu, norms, dtype)
    for rows, part in batch.parts:
        arguments = packed(embedded[rows]), None if hidden is None else packed(hidden[rows]), carry
        if gpu is None:
            output[rows] = _reference(*arguments, norms, part)
            continue
        _kernel(gpu, *norms.sizes, dtype).launch(
            (len(part.positions), norms.sizes[0]),
            WARPS * WARP,
            *arguments,
            tuple(None if norm is None else norm.weight for norm in norms),
            float(norms.hidden.epsilon),
            part.rows,
            part.page_table,
            part.page_table.stride(0),
            output[rows],
        )
    return output


@functools.cache
def _kernel(gpu: jit.Gpu, streams: int, width: int, final_norm: bool, dtype: torch.dtype) -> jit.Kernel:
    source = Path(__file__).with_name("mtp_inputs.cu")
    return gpu.kernel(
        source, OUTPUT=dtype, STREAMS=streams, WIDTH=width, FINAL_NORM=final_norm, PAGE_TOKENS=PAGE_TOKENS, WARPS=WARPS
    )


# ---- The reference and the self-check


def _reference(
    embedded: Tensor, hidden: Tensor | None, carry: Tensor | None, norms: InputNorms, batch: ForwardBatch
) -> Tensor:
    def normed(x: Tensor, norm: Norm | None) -> Tensor:
        x = x.view(len(x), *norms.sizes[:2])
        return (
            x if norm is None else torch.rms_norm(x, x.shape[2:], eps=norm.epsilon) * norm.weight.view(-1, x.shape[2])
        )

    previous = torch.zeros_like(embedded) if hidden is None else hidden.roll(int(carry is not None), 0)
    if carry is not None:
        _exchange(previous, hidden, carry, batch)
    previous[batch.positions <= 0] = 0
    return torch.cat(
        [normed(embedded, norms.embedding), normed(normed(previous, norms.final), norms.hidden)], 2
    ).flatten(1)


def _exchange(previous: Tensor, hidden: Tensor | None, carry: Tensor, batch: ForwardBatch) -> None:
    for sequence, rows, span in batch.read_spans():
        pages = batch.page_table[sequence]
        if span.start > 0:
            previous[rows.start] = carry[pages[(span.start - 1) // PAGE_TOKENS]]
        if hidden is not None:
            last_rows = {(span.start + index) // PAGE_TOKENS: rows.start + index for index in range(span.length)}
            carry[pages[list(last_rows)]] = hidden[list(last_rows.values())]


def _checked(gpu: jit.Gpu, like: InputNorms, dtype: torch.dtype) -> jit.Gpu:
    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[Tensor]:
        width, spans = len(like.hidden.weight), (Span(0, 3), Span(PAGE_TOKENS - 2, 6))
        batch = ForwardBatch.of_spans(spans, inputs.integers([1, 1, 2, 0]).view(2, 2))
        embedded, hidden = (inputs.normal(len(batch.positions), width, deviation=3.0) for _ in range(2))
        embedding, final, own = (
            Norm(inputs.factors(len(norm.weight)), 0.5) for norm in (like.embedding, *[like.hidden] * 2)
        )
        carry, norms = inputs.normal(3, width), InputNorms(embedding, like.final and final, own)
        arguments = embedded, hidden, carry, norms, batch
        return [mtp_inputs(*arguments, dtype) if gpu else _reference(*arguments), carry]

    key = "mtp_inputs", like.sizes, dtype
    return selfcheck.passing(
        "mtp_inputs", gpu, like.hidden.weight.device, lambda _: key, selfcheck.against_reference(run)
    )
