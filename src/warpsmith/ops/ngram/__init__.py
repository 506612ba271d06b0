"""Hashed n-gram embeddings, on either side of the lookup in their table and its projection."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.checks import kernels_for, packed
from warpsmith.ops.ngram import reference
from warpsmith.ops.ngram.layer import Ngrams, NgramShape, NgramState

__all__ = ["NgramShape", "NgramState", "Ngrams", "add_ngrams", "hash_ngrams"]

THREADS, THREAD_COLUMNS = 256, 8


def hash_ngrams(tokens: Tensor, layer: Ngrams, state: NgramState, batch: ForwardBatch) -> Tensor:
    """int32 [tokens] -> int32 [tokens, heads]: the rows of the table. It must come before the batch's `add_ngrams`."""
    gpu = _gpu_for(layer, state)
    return batch.map(lambda rows, part: _hash(gpu, rows, layer, state, part), tokens)


def add_ngrams(
    streams: Tensor, projected: Tensor, tokens: Tensor, layer: Ngrams, state: NgramState, batch: ForwardBatch
) -> Tensor:
    """Returns the streams, float32 [tokens, streams, hidden], with the embeddings added, and advances the state.

    `projected` is [tokens, (streams + 1) * hidden]: the keys, then the value. A slot must have seen the tokens before
    its sequence's first one here.
    """
    gpu = _gpu_for(layer, state)
    return batch.map(lambda x, p, t, part: _add(gpu, x, p, t, layer, state, part), streams, projected, tokens)


def _hash(gpu: jit.Gpu | None, tokens: Tensor, layer: Ngrams, state: NgramState, batch: ForwardBatch) -> Tensor:
    if gpu is None:
        return reference.hash_ngrams(tokens, layer, state, batch)
    ids = tokens.new_empty(len(tokens), layer.shape.heads)
    _kernel(gpu, "ngram_hash", layer.shape, state.conv_state.dtype, layer.epsilon).launch(
        ceil_div(ids.numel(), THREADS), THREADS, _history(tokens, state, batch), layer.hash, ids
    )
    return ids


def _add(
    gpu: jit.Gpu | None,
    streams: Tensor,
    projected: Tensor,
    tokens: Tensor,
    layer: Ngrams,
    state: NgramState,
    batch: ForwardBatch,
) -> Tensor:
    if gpu is None:
        return reference.add_ngrams(streams, projected, tokens, layer, state, batch)
    shape, history, streams = layer.shape, _history(tokens, state, batch), packed(streams)
    output, older, inputs = (torch.empty_like(streams, dtype=kind) for kind in (None, None, projected.dtype))
    norms = layer.query_norm, layer.key_norm, layer.conv_norm
    _kernel(gpu, "ngram_gate", shape, projected.dtype, layer.epsilon).launch(
        (len(tokens), shape.streams),
        THREADS,
        *(history, streams, packed(projected), norms, layer.convolution, inputs, older, output),
    )
    _kernel(gpu, "ngram_conv", shape, projected.dtype, layer.epsilon).launch(
        (len(tokens), ceil_div(shape.streams * shape.hidden, THREADS * THREAD_COLUMNS)),
        THREADS,
        *(history, layer.convolution, inputs, older, output),
    )
    return output


def _history(tokens: Tensor, state: NgramState, batch: ForwardBatch) -> jit.Argument:
    """A kernel's `History`."""
    return batch.rows, tokens.contiguous(), batch.state_slots, batch.snapshots, *state


@functools.cache
def _kernel(gpu: jit.Gpu, name: str, shape: NgramShape, dtype: torch.dtype, epsilon: float) -> jit.Kernel:
    sizes = {name.upper(): size for name, size in shape._asdict().items()}
    return gpu.kernel(
        Path(__file__).with_name(f"{name}.cu"),
        ELEMENT=dtype,
        HISTORY=shape.history,
        RING=shape.ring,
        EPSILON=float(epsilon),
        MIN_SCORE=reference.MIN_SCORE,
        THREADS=THREADS,
        **sizes,
    )


def _gpu_for(layer: Ngrams, state: NgramState) -> jit.Gpu | None:
    gpu = kernels_for(state.conv_state, state.conv_state.dtype)
    return gpu if gpu is None or gpu.verified else _checked(gpu, layer, state.conv_state.dtype)


def _checked(gpu: jit.Gpu, real: Ngrams, dtype: torch.dtype) -> jit.Gpu:
    """The self-check, with weights and a state that are made up. Decode rows take the same kernels as this prefill."""
    shape, spans = real.shape, (Span(0, PAGE_TOKENS + 5), Span(2 * PAGE_TOKENS - 3, 9))
    width, count = shape.streams * shape.hidden, sum(span.length for span in spans)

    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[Tensor]:
        weights = *inputs.factors(3, width), inputs.normal(width, shape.conv_kernel)
        layer = Ngrams(shape, real.hash.to(inputs.device), *weights, real.epsilon)  # type: ignore[call-arg,arg-type]
        state = NgramState(inputs.choices(3, shape.ring, 999), inputs.normal(3, shape.ring, width, dtype=dtype))
        tokens, slots = inputs.choices(1, count, 999)[0], inputs.integers([2, 0])
        batch = ForwardBatch.of_spans(spans, slots[:, None], state_slots=slots)
        streams = inputs.normal(count, shape.streams, shape.hidden)
        projected = inputs.normal(count, width + shape.hidden, dtype=dtype)
        ids = _hash(gpu, tokens, layer, state, batch)
        return [ids, _add(gpu, streams, projected, tokens, layer, state, batch), *state]

    key = "ngram_hash, ngram_gate and ngram_conv", shape, dtype, real.epsilon
    trial = selfcheck.against_reference(run, selfcheck.BF16)
    return selfcheck.passing("n-grams", gpu, real.hash.device, lambda _: key, trial)
