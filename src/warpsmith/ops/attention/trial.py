"""The self-checks of attention, on small caches of their own. Each takes the function that it checks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Inputs
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.attention.layer import LatentAttention, Rope, SelfAttention
from warpsmith.ops.attention.params import AttentionParams, AttentionShape
from warpsmith.ops.attention.rope import Prologue
from warpsmith.ops.attention.select import DecodeConfig, DecodeTraits, PrefillConfig, has_kernel, select
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span, pages_for
from warpsmith.ops.norm import Norm

_QUERIES, _KEYS = 141, 301  # of a sequence: more than one tile, and the last is partly filled
_OUTSIDE_WINDOW = 70  # keys
_SCORE_DEVIATION = 1.5  # enough that the softmax is far from uniform
_ROUNDING = 2 * selfcheck.BF16  # of the queries and the probabilities, and then of the output
_SPANS = Span(0, 37), Span(_KEYS - 45, 45)


def checked(
    gpu: jit.Gpu, run: Callable[..., tuple[Tensor, Tensor | None]], params: AttentionParams, with_lse: bool
) -> jit.Gpu:
    """The check of `dispatch.run`, for a call with the same shape and options as `params`."""
    shape, rows = params.shape, params.decode_rows
    options = tuple(bool(x) if isinstance(x, int) else x is not None for x in params[4:])

    def key(gpu: jit.Gpu) -> selfcheck.Key | None:
        if not has_kernel(gpu, rows):
            return None
        config = _config(gpu, shape, rows)
        return config.kernel, shape, config, options, with_lse, rows is None and gpu.hopper and _can_map(params)

    def trial(gpu: jit.Gpu, inputs: Inputs) -> Sequence[selfcheck.Comparison]:
        config = select(gpu, shape, rows)
        if isinstance(config, DecodeConfig):
            sizes = _sequences(gpu, shape, rows or 1), 1, _keys_to_split(shape, config)
        else:  # a persistent block should take a second tile
            sequences = ceil_div(gpu.num_sms * config.block_m, _QUERIES * shape.query_heads) + 1
            sizes = min(sequences, 16), _QUERIES, _KEYS

        def call(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
            output, lse = run(gpu, _like(params, inputs, *sizes), with_lse)
            return [output] if lse is None else [output, lse.flatten()]

        return selfcheck.against_reference(call, max(_ROUNDING, selfcheck.ROUNDING[shape.q_dtype]))(gpu, inputs)

    return selfcheck.passing("attention", gpu, params.q.device, key, trial)


def checked_layer(
    gpu: jit.Gpu,
    attend_on: Callable[..., Tensor],
    qkv: Tensor,
    layer: SelfAttention,
    kv_dtype: torch.dtype,
    batch: ForwardBatch,
) -> jit.Gpu:
    """The check of an engine's layer, from its RoPE and its write to the cache to its output."""
    heads, dtype, shape = layer.heads, qkv.dtype, layer.decode_shape(qkv.dtype, kv_dtype)
    rows, width = len(qkv) if batch.cu_seqlens_q is None else None, batch.width
    options = *(x is not None for x in (layer.window, layer.sinks, layer.cache_scales, batch.spans)), width > 1

    def key(gpu: jit.Gpu) -> selfcheck.Key:
        kernel = "rope_and_append with its attention" if rows is None else "decode_attention with RoPE"
        return kernel, Prologue.of(layer, dtype, kv_dtype), layer.scale, options, rows and _config(gpu, shape, rows)

    def trial(gpu: jit.Gpu, inputs: Inputs) -> Sequence[selfcheck.Comparison]:
        spans: tuple[Span, ...] = _SPANS
        if rows is not None:  # one sequence is long, and the others are short
            config = select(gpu, shape, rows)
            assert isinstance(config, DecodeConfig)
            sequences = ceil_div(_sequences(gpu, shape, rows), width)
            others = (Span(7 * row % PAGE_TOKENS, width) for row in range(1, sequences))
            spans = Span(_keys_to_split(shape, config) - 1, width), *others
        return selfcheck.against_reference(lambda gpu, inputs: call(gpu, inputs, spans), _ROUNDING)(gpu, inputs)

    def call(gpu: jit.Gpu | None, inputs: Inputs, spans: tuple[Span, ...]) -> list[Tensor]:
        context, query_size = max(span.stop for span in spans), _SCORE_DEVIATION / layer.scale / heads.head_dim**0.5
        made_up = replace(
            layer,
            rope=made_up_rope(inputs, layer.rope, context),
            query_norm=made_up_norm(inputs, layer.query_norm, query_size),
            key_norm=made_up_norm(inputs, layer.key_norm),
            window=layer.window and context - _OUTSIDE_WINDOW,
            sinks=None if layer.sinks is None else inputs.normal(heads.query, mean=4.0),
            cache_scales=None if layer.cache_scales is None else inputs.factors(2, heads.key_value),
        )
        small, pages, slots = made_up_batch(inputs, spans, decoding=rows is not None)
        cache_shape = sum(pages_for(span.stop) for span in spans), heads.key_value, PAGE_TOKENS, heads.head_dim
        keys, values = (inputs.normal(*cache_shape, dtype=kv_dtype) for _ in range(2))
        x = inputs.normal(len(small.positions), heads.total * heads.head_dim, dtype=dtype)
        heads.split(x)[0].mul_(1 if layer.query_norm else query_size)
        output = attend_on(gpu, x, made_up, keys, values, small if batch.spans else replace(small, spans=None))
        return [torch.unflatten(output, 1, (heads.query, -1)), *(x.cpu()[pages, :, slots] for x in (keys, values))]

    return selfcheck.passing("attention", gpu, qkv.device, key, trial)


def checked_latents(
    gpu: jit.Gpu,
    append_latents: Callable[..., Tensor],
    layer: LatentAttention,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    decoding: bool,
) -> jit.Gpu:
    """The check of MLA's write to the cache. `dtypes` are those of the queries, the latents and the cache."""
    heads, rank, rope_dim = layer.heads, layer.kv_lora_rank, layer.rope.dim
    spans = tuple(Span(span.start, 1) for span in _SPANS) if decoding else _SPANS

    def call(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
        norm, unused = Norm(inputs.factors(rank), layer.latent_norm.epsilon), inputs.normal(heads, rank, 1)
        made_up = LatentAttention(layer.scale, made_up_rope(inputs, layer.rope, _KEYS), norm, unused, unused.mT, 1.5)
        batch, pages, slots = made_up_batch(inputs, spans, decoding)
        queries, q_rope = (inputs.normal(len(pages), heads, rope_dim, dtype=dtypes[0]) for _ in range(2))
        latents = inputs.normal(len(pages), rank + rope_dim, dtype=dtypes[1])
        cache = inputs.normal(max(pages) + 1, PAGE_TOKENS, rank + rope_dim, dtype=dtypes[2])
        lengths = append_latents(gpu, queries, latents, made_up, cache, batch, q_rope)
        return [lengths, q_rope, cache.cpu()[pages, slots]]

    key = "append_latents", dtypes, heads, rank, rope_dim, layer.rope.interleaved, layer.latent_norm.epsilon, decoding
    return selfcheck.passing("MLA", gpu, layer.key_up.device, lambda _: key, selfcheck.against_reference(call))


# ---- Sizes


def _config(gpu: jit.Gpu, shape: AttentionShape, rows: int | None) -> DecodeConfig | PrefillConfig:
    """The config, as far as it decides what is compiled: of the splits, only whether there are any."""
    config = select(gpu, shape, rows)
    return config._replace(max_splits=min(config.max_splits, 2)) if isinstance(config, DecodeConfig) else config


def _sequences(gpu: jit.Gpu, shape: AttentionShape, rows: int) -> int:
    return selfcheck.trial_size(rows, lambda rows: _config(gpu, shape, rows), 3, 2 * gpu.num_sms + 1)


def _keys_to_split(shape: AttentionShape, config: DecodeConfig) -> int:
    """A context that is split, even within a window, if the config allows it."""
    if config.max_splits == 1:
        return _KEYS
    return max(config.split_kv_threshold, DecodeTraits.of(shape).keys_per_split(config)) + _OUTSIDE_WINDOW + 37


def _can_map(params: AttentionParams) -> bool:
    params = params.for_kernels()
    return all(jit.can_map(x if x.stride(0) else x[:1]) for x in (params.k, params.v))


# ---- Made-up inputs


def _like(params: AttentionParams, inputs: Inputs, sequences: int, queries: int, keys: int) -> AttentionParams:
    """A call with the same shape and options. Its sequences share their keys' memory, each in another order."""
    shape, page_table, cu_seqlens_q = params.shape, None, None
    pages = ceil_div(keys, shape.page_size) if shape.page_size else 0

    def cache(head_dim: int) -> Tensor:
        if pages:
            return inputs.normal(pages + 2, shape.kv_heads, shape.page_size, head_dim, dtype=shape.kv_dtype)
        if queries > 1:
            return inputs.normal(sequences, shape.kv_heads, keys, head_dim, dtype=shape.kv_dtype)
        rows = inputs.normal(shape.kv_heads, keys + sequences - 1, head_dim, dtype=shape.kv_dtype)
        return rows.unfold(1, keys, 1).permute(1, 0, 3, 2)

    k = cache(shape.head_dim)
    v = k[..., : shape.head_dim_v] if shape.latent else cache(shape.head_dim_v)
    if queries > 1 and not _can_map(params):  # TMA cannot broadcast
        k = (k[:, :1] if shape.kv_heads > 1 else k[:, :, :1]).expand(k.shape)
    if pages:
        page_table = inputs.choices(sequences, pages, pages + 2)
    q_shape = sequences, shape.query_heads, queries, shape.head_dim
    if params.cu_seqlens_q is not None:
        bounds = [0, *itertools.accumulate(queries - 3 * index for index in range(sequences))]
        q_shape, cu_seqlens_q = (1, shape.query_heads, bounds[-1], shape.head_dim), inputs.integers(bounds)
    optional = {
        "sinks": inputs.normal(shape.query_heads, mean=4.0),
        "kv_starts": inputs.integers([5 * index % 23 for index in range(sequences)]),
        "kv_lengths": inputs.integers([keys - 41 * index % 128 for index in range(sequences)]),
        "q_scale": inputs.factors(shape.query_heads),
        "k_scale": inputs.factors(shape.kv_heads),
        "v_scale": inputs.factors(shape.kv_heads),
    }
    return params._replace(
        q=inputs.normal(*q_shape, dtype=shape.q_dtype),
        k=k,
        v=v,
        scale=_SCORE_DEVIATION / shape.head_dim**0.5,
        window=params.window and keys - _OUTSIDE_WINDOW,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        **{name: x for name, x in optional.items() if getattr(params, name) is not None},  # type: ignore[arg-type]
    )


def made_up_batch(inputs: Inputs, spans: tuple[Span, ...], decoding: bool) -> tuple[ForwardBatch, list[int], list[int]]:
    """A batch whose sequences have their pages in reverse, and the page and slot of each new token."""
    counts = [pages_for(span.stop) for span in spans]
    ends = itertools.accumulate(counts)
    table = [[end - 1 - page % count for page in range(max(counts))] for end, count in zip(ends, counts, strict=True)]
    new = [(row, position) for row, span in zip(table, spans, strict=True) for position in range(span.start, span.stop)]
    page_table = inputs.integers([page for row in table for page in row]).view(len(spans), -1)
    batch = ForwardBatch.of_spans(spans, page_table)
    pages, slots = [row[at // PAGE_TOKENS] for row, at in new], [at % PAGE_TOKENS for _, at in new]
    return ForwardBatch(batch.positions, page_table, width=spans[0].length) if decoding else batch, pages, slots


def made_up_rope(inputs: Inputs, like: Rope, context: int) -> Rope:
    angles = inputs.normal(context, like.dim // 2, deviation=3.0)
    return Rope(torch.stack([angles.cos(), angles.sin()], 2), like.interleaved)


def made_up_norm(inputs: Inputs, like: Norm | None, size: float = 1.0) -> Norm | None:
    return like and Norm(size * inputs.factors(len(like.weight)), like.epsilon)
