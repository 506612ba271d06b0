"""`attention` in plain PyTorch: the specification, and the CPU back end. Arithmetic is at least FP32."""

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention.call import Call
from warpsmith.ops.checks import without_autocast

MAX_SCORES = 1 << 24  # in memory at once


@without_autocast
def attend(call: Call, output: Tensor, lse: Tensor | None) -> None:
    """Fill `call.results`."""
    exact = torch.promote_types(call.output_type, torch.float32)
    output.zero_()
    if lse is not None:
        lse[:] = -torch.inf if call.sinks is None else call.sinks[:, None]
    starts = [0] * call.sequences if call.kv_starts is None else call.kv_starts.tolist()
    stops = [call.capacity] * call.sequences if call.kv_lengths is None else call.kv_lengths.tolist()
    for sequence, (rows, start, stop) in enumerate(zip(_rows(call), starts, stops, strict=True)):
        q, stop = call.q[rows], min(stop, call.capacity)
        start = max(start, 0, stop - q.shape[1] + 1 - call.window if call.window else 0)
        if start >= stop or q.shape[1] == 0:
            continue
        k, v = (_slots(call, x, sequence, start, stop) for x in (call.k, call.v))
        inputs = widened(q, call.q_scale, exact), widened(k, call.k_scale, exact), widened(v, call.v_scale, exact)
        output[rows], totals = one_sequence(*inputs, call.scale, call.causal, call.window, call.sinks, lse is not None)
        if lse is not None and totals is not None:
            lse[rows] = totals


def one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    sinks: Tensor | None = None,
    with_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, and perhaps the log of each row's sum: a band of queries at a time, over the keys that it sees.

    All are [heads, rows, width]. There is a key, and the last query stands at the last one.
    """
    (heads, queries, width), (cache_heads, keys, _) = q.shape, k.shape
    output = q.new_zeros(heads, queries, v.shape[2])
    lse = q.new_full((heads, queries), -torch.inf) if with_lse or sinks is not None else None
    band, reach = max(1, MAX_SCORES // (heads * keys)), window or keys
    slots = torch.arange(keys, device=q.device)
    for first in range(max(queries - keys, 0) if causal else 0, queries, band):
        rows = slice(first, min(first + band, queries))
        asking = slice(keys - queries + rows.start, keys - queries + rows.stop)
        seen = slice(max(asking.start + 1 - reach, 0), asking.stop) if causal else slice(None)
        scores = (q[:, rows] * scale).reshape(cache_heads, -1, width) @ k[:, seen].mT
        each_head = scores.view(heads, -1, scores.shape[2])
        if causal:
            age = slots[asking, None] - slots[seen]
            each_head.masked_fill_((age < 0) | (age >= reach), -torch.inf)
        output[:, rows] = (scores.softmax(2) @ v[:, seen]).view(heads, -1, v.shape[2])
        if lse is not None:
            lse[:, rows] = each_head.logsumexp(2)
    if lse is None or sinks is None:
        return output, lse
    keys_share = (lse - sinks[:, None]).sigmoid().nan_to_num()  # it is NaN with no key and no sink
    return output.mul_(keys_share[..., None]), lse.logaddexp(sinks[:, None])


def widened(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that [heads, rows, width] stands for."""
    return x.to(dtype) if scales is None else x.to(dtype) * scales[:, None, None]


def _rows(call: Call) -> list[tuple[int, slice, slice]]:
    """Where each sequence lies in `q`."""
    if call.q_starts is None:
        return [(sequence, slice(None), slice(None)) for sequence in range(call.sequences)]
    starts, tokens = call.q_starts.tolist(), call.q.shape[2]
    if sorted(bounds := [0, *starts, tokens]) != bounds:
        raise ArgumentError(f"q_starts is {call.q_starts}; it should never fall, and lie within the {tokens} tokens")
    return [(0, slice(None), slice(*starts[sequence : sequence + 2])) for sequence in range(call.sequences)]


def _slots(call: Call, x: Tensor, sequence: int, start: int, stop: int) -> Tensor:
    if call.page_table is None:
        return x[sequence, :, start:stop]
    first, skipped = divmod(start, x.shape[2])
    pages = call.page_table[sequence, first : (stop - 1) // x.shape[2] + 1]
    if pages.min() < 0 or pages.max() >= len(x):
        raise ArgumentError(f"page_table gives sequence {sequence} the pages {pages}; k has only 0 to {len(x) - 1}")
    return x[pages].transpose(0, 1).flatten(1, 2).narrow(1, skipped, stop - start)
