"""`warpsmith.attention` and `warpsmith.mla_decode`.

Only shapes and types are checked here, since reading values would wait for the GPU.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import ELEMENTS
from warpsmith.ops.attention import dispatch, mla
from warpsmith.ops.attention.params import FP8, MAX_ROWS, AttentionParams
from warpsmith.ops.attention.select import has_kernel
from warpsmith.ops.checks import FLOATS, check_activations, check_count, check_number, check_tensor, kernels_for

INDICES = (torch.int32, torch.int64)
KV_LORA_RANK, LATENT_DIM = 512, 576  # of `mla_decode`: a latent, and a latent with its RoPE key


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_starts: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, forward only. With `return_lse`, also the log of each row's sum of exponentials.

    q is [batch, heads, queries, head_dim], and k and v are [batch, kv_heads, keys, head_dim]; v's head_dim may differ.
    A sequence's keys are its slots `kv_starts` to `kv_lengths - 1`. If `causal`, its last query stands at the last
    of them, and a query sees `window` keys, its own included. `sinks` [heads] are scores with no value.

    With `page_table` [batch, pages], k and v are [pages, kv_heads, page_size, head_dim]. With `q_starts` [batch + 1],
    q is packed as [tokens, heads, head_dim]. So may k and v be, with `kv_starts` [batch + 1] if theirs differ.

    k and v, or all three, may be FP8 E4M3. Their scales are numbers, or tensors of one value or one a head.
    """
    q, q_starts = _queries(q, q_starts)
    _, heads, queries, head_dim = q.shape
    sequences = q.shape[0] if q_starts is None else q_starts.shape[0] - 1
    if q_starts is not None and page_table is None and isinstance(k, Tensor) and k.ndim == 3:
        k, v, kv_starts, kv_lengths = _packed_keys(q, k, v, q_starts, kv_starts, kv_lengths)
    else:
        _check_keys(q, k, v, [sequences if page_table is None else "pages", "kv_heads", "keys"])
    page_table = _indices("page_table", page_table, [sequences, "pages"], q)
    if page_table is not None and 0 in (k.shape[0], k.shape[2]):
        raise ArgumentError(f"k has shape {list(k.shape)}; with page_table it should have a page, and slots in it")

    if not isinstance(causal, bool):
        raise ArgumentError(f"causal is {causal!r}; it should be True or False")
    if window is not None:
        check_count("window", window, 2**63 - 1)
        if not causal and (queries > 1 or q_starts is not None):
            raise ArgumentError(f"window is {window}, but causal is False; a window looks back, and needs causal=True")
        causal, window = True, min(window, MAX_ROWS)
    if sinks is not None:
        sinks = check_tensor("sinks", sinks, [heads], FLOATS, q.device).float()

    # Numbers on the way to the scores join `scale`, which costs no launch.
    factor = head_dim**-0.5 if scale is None else _factor("scale", scale)
    if q_scale is not None and not isinstance(q_scale, Tensor):
        factor, q_scale = factor * _factor("q_scale", q_scale), None
    if k_scale is not None and not isinstance(k_scale, Tensor):
        factor, k_scale = factor * _factor("k_scale", k_scale), None
    if v_scale is not None and not isinstance(v_scale, Tensor):
        v_scale = q.new_full((), _factor("v_scale", v_scale), dtype=torch.float32)

    params = AttentionParams(
        q,
        k,
        v,
        factor,
        causal,
        window,
        sinks,
        _indices("kv_starts", kv_starts, [sequences], q),
        _indices("kv_lengths", kv_lengths, [sequences], q),
        page_table,
        q_starts,
        _for_each_head("q_scale", q_scale, q),
        _for_each_head("k_scale", k_scale, k),
        _for_each_head("v_scale", v_scale, v),
    )
    _refuse_gradients("attention", dict(zip(AttentionParams._fields, params, strict=True)))
    results = _run(params, bool(return_lse))
    if q_starts is not None:
        results = [x[0].transpose(0, 1) for x in results]
    return tuple(results) if return_lse else results[0]


def mla_decode(q: Tensor, cache: Tensor, page_table: Tensor, kv_lengths: Tensor, *, scale: float) -> Tensor:
    """One step of multi-head latent attention, with the projections absorbed: softmax(scale * q c^T) c[:, :512].

    q is [batch, heads, 576] and cache [pages, page_size, 576], in the same type or FP8 E4M3. A sequence's rows c are
    the first `kv_lengths` [batch] on its pages in `page_table` [batch, pages]. The result is [batch, heads, 512].
    """
    batch, _, _ = check_activations("q", q, ["batch", "heads", LATENT_DIM]).shape
    check_tensor("cache", cache, ["pages", "page_size", LATENT_DIM], [q.dtype, FP8], q.device)
    check_tensor("page_table", page_table, [batch, "pages"], INDICES, q.device)
    check_tensor("kv_lengths", kv_lengths, [batch], INDICES, q.device)
    if 0 in cache.shape:
        raise ArgumentError(f"cache has shape {list(cache.shape)}; it should have a page, and slots in it")
    _refuse_gradients("mla_decode", {"q": q, "cache": cache})
    params = AttentionParams(
        _queries(q[:, :, None], None)[0],
        *mla.as_kv(cache, KV_LORA_RANK),
        _factor("scale", scale),
        kv_lengths=_as_int32(kv_lengths),
        page_table=_as_int32(page_table),
        latent=True,
    )
    return _run(params, with_lse=False)[0][:, :, 0]


# ---- Running a checked call, eagerly or as one operator of a compiled graph


def _run(params: AttentionParams, with_lse: bool) -> list[Tensor]:
    """The output, followed by the LSE if it is asked for."""
    queries, group = params.q.shape[2], params.q.shape[1] // params.k.shape[1]
    if params.capacity > MAX_ROWS or queries * group > MAX_ROWS:
        found = f"{queries} queries of {group} heads a group, and k {params.capacity} keys a sequence"
        raise ArgumentError(f"q has {found}; each should come to at most {MAX_ROWS}")
    results: list[Tensor] = (_operator if torch.compiler.is_compiling() else _eager)(*params, with_lse)
    return results


def _eager(*arguments: Any) -> list[Tensor]:
    params, with_lse = AttentionParams(*arguments[:-1]), arguments[-1]
    gpu = kernels_for(params.q, params.shape.output_dtype)
    if gpu is not None and not has_kernel(gpu, params.decode_rows):
        warnings.warn(f"{gpu.name} has no tensor cores, so PyTorch's products compute attention", stacklevel=4)
    return [x for x in dispatch.run(gpu, params, with_lse) if x is not None]


def _fake(*arguments: Any) -> list[Tensor]:
    return [x for x in AttentionParams(*arguments[:-1]).new_results(arguments[-1]) if x is not None]


_operator = torch.library.custom_op(
    "warpsmith::attention",
    _eager,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, float scale, bool causal, SymInt? window, Tensor? sinks, Tensor? kv_starts, "
    "Tensor? kv_lengths, Tensor? page_table, Tensor? cu_seqlens_q, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
    "bool latent, bool with_lse) -> Tensor[]",
)
_operator.register_fake(_fake)


# ---- Checks


def _refuse_gradients(function: str, inputs: dict[str, object]) -> None:
    if torch.is_grad_enabled():
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise ArgumentError(
                    f"{name} requires a gradient, but {function} has no backward pass; "
                    "call it under torch.no_grad() or torch.inference_mode()"
                )


def _queries(q: Tensor, q_starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    shape = ["batch", "heads", "queries", "head_dim"] if q_starts is None else ["tokens", "heads", "head_dim"]
    check_tensor("q", q, shape, [*(ELEMENTS if getattr(q, "is_cuda", False) else FLOATS), FP8])
    if 0 in (q.shape[1], q.shape[-1]):
        raise ArgumentError(f"q has shape {list(q.shape)}; it should have heads, and values in them")
    q_starts = _indices("q_starts", q_starts, ["batch + 1"], q)
    if q_starts is None:
        return q, None
    if q_starts.shape[0] == 0:
        raise ArgumentError("q_starts is empty; it should have each sequence's first row, and then the end of the last")
    return q.transpose(0, 1)[None], q_starts


def _check_keys(q: Tensor, k: Tensor, v: Tensor, leading: list[int | str]) -> None:
    check_tensor("k", k, [*leading, q.shape[3]], dict.fromkeys([q.dtype, FP8]), q.device)
    check_tensor("v", v, [*k.shape[:-1], "head_dim"], [k.dtype], q.device)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ArgumentError(f"k has {k.shape[1]} heads; that should divide the {q.shape[1]} of q")
    if v.shape[-1] == 0:
        raise ArgumentError(f"v has shape {list(v.shape)}; its heads should have values")


def _packed_keys(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, kv_starts: Tensor | None, kv_lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every sequence gets all of the tokens as its slots, and a range of them as its keys."""
    _check_keys(q, k, v, [q.shape[2] if kv_starts is None else "tokens", "kv_heads"])
    if kv_lengths is not None:
        raise ArgumentError("kv_lengths is given, but k is packed; it should be None, as kv_starts has the lengths")
    bounds = q_starts if kv_starts is None else check_tensor("kv_starts", kv_starts, q_starts.shape, INDICES, q.device)
    k, v = (x.transpose(0, 1).expand(bounds.shape[0] - 1, -1, -1, -1) for x in (k, v))
    return k, v, bounds[:-1], bounds[1:]


def _indices(name: str, value: Tensor | None, shape: list[int | str], q: Tensor) -> Tensor | None:
    return None if value is None else _as_int32(check_tensor(name, value, shape, INDICES, q.device))


def _as_int32(indices: Tensor) -> Tensor:
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, MAX_ROWS).int()


def _factor(name: str, value: float) -> float:
    check_number(name, value)
    if value < 0:
        raise ArgumentError(f"{name} is {value!r}; it should not be negative")
    return float(value)


def _for_each_head(name: str, scale: Tensor | None, x: Tensor) -> Tensor | None:
    if scale is None:
        return None
    each = scale.reshape(()).expand(x.shape[1]) if scale.numel() == 1 else scale
    return check_tensor(name, each, [x.shape[1]], FLOATS, x.device).float()
