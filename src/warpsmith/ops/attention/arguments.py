"""What `attention` asks of its arguments. Only shapes and types are checked: values would wait for the GPU."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import ELEMENTS, MAX_LOAD_BYTES
from warpsmith.ops.attention.call import FP8, MAX_ROWS, Call
from warpsmith.ops.checks import FLOATS, check_count, check_number, check_tensor

INDICES = (torch.int32, torch.int64)
WIDEST_HEAD = 512  # the queries of four warps then take 64 KB of shared memory

Scale = Tensor | float | None


def checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    kv_lengths: Tensor | None,
    page_table: Tensor | None,
    q_starts: Tensor | None,
    scales: tuple[Scale, Scale, Scale],
) -> Call:
    q, q_starts = _queries(q, q_starts)
    _, heads, queries, width = q.shape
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
    q_scale, k_scale, v_scale = scales
    factor = width**-0.5 if scale is None else _factor("scale", scale)
    if q_scale is not None and not isinstance(q_scale, Tensor):
        factor, q_scale = factor * _factor("q_scale", q_scale), None
    if k_scale is not None and not isinstance(k_scale, Tensor):
        factor, k_scale = factor * _factor("k_scale", k_scale), None
    if v_scale is not None and not isinstance(v_scale, Tensor):
        v_scale = q.new_full((), _factor("v_scale", v_scale), dtype=torch.float32)

    call = Call(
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
    if call.capacity > MAX_ROWS or queries * call.group > MAX_ROWS:
        found = f"{queries} queries of {call.group} heads a group, and k {call.capacity} keys a sequence"
        raise ArgumentError(f"q has {found}; each should come to at most {MAX_ROWS}")
    return call


def refuse_gradients(function: str, inputs: Iterable[tuple[str, object]]) -> None:
    if torch.is_grad_enabled():
        for name, value in inputs:
            if isinstance(value, Tensor) and value.requires_grad:
                raise ArgumentError(
                    f"{name} requires a gradient, but {function} has no backward pass; "
                    "call it under torch.no_grad() or torch.inference_mode()"
                )


def for_kernels(call: Call, widest: int = WIDEST_HEAD) -> Call:
    """`call` as kernels read it: rows in aligned 16-byte pieces, and dense indices. Other views are copied."""
    for name, x in ("q", call.q), ("k", call.k), ("v", call.v):
        piece = MAX_LOAD_BYTES // x.itemsize
        if x.shape[3] % piece or x.shape[3] > widest:
            raise ArgumentError(
                f"{name} has heads of {x.shape[3]}; on a GPU they should be a multiple of {piece} up to {widest}"
            )
    names = "sinks", "kv_starts", "kv_lengths", "page_table", "q_starts"
    dense = {name: x.contiguous() for name in names if (x := getattr(call, name)) is not None}
    return call._replace(q=_in_pieces(call.q), k=_in_pieces(call.k), v=_in_pieces(call.v), **dense)


def _in_pieces(x: Tensor) -> Tensor:
    *strides, last = x.stride()
    if last == 1 and not (
        x.data_ptr() % MAX_LOAD_BYTES or any(stride * x.itemsize % MAX_LOAD_BYTES for stride in strides)
    ):
        return x
    distinct = x if strides[0] else x[:1]  # packed keys are one tensor, which every sequence sees
    return distinct.new_empty(distinct.shape).copy_(distinct).expand(x.shape)


def _queries(q: Tensor, q_starts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    shape = ["batch", "heads", "queries", "width"] if q_starts is None else ["tokens", "heads", "width"]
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
    check_tensor("v", v, [*k.shape[:-1], "width"], [k.dtype], q.device)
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
    if value is None or check_tensor(name, value, shape, INDICES, q.device).dtype == torch.int32:
        return value
    return value.clamp(-1, MAX_ROWS).int()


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
