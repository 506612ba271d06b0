"""`warpsmith.attention`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from warpsmith.ops.attention import arguments, decode, fused, plain
from warpsmith.ops.attention.call import Call
from warpsmith.ops.checks import kernels_for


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

    q is [batch, heads, queries, width], and k and v are [batch, kv_heads, keys, width]; v may have another width.
    A sequence's keys are its slots `kv_starts` to `kv_lengths - 1`. If `causal`, its last query stands at the last
    of them, and a query sees `window` keys, its own included. `sinks` [heads] are scores with no value.

    With `page_table` [batch, pages], k and v are [pages, kv_heads, page_size, width]. With `q_starts` [batch + 1],
    q is packed as [tokens, heads, width]. So may k and v be, with `kv_starts` [batch + 1] if theirs differ.

    k and v, or all three, may be FP8 E4M3. Their scales are numbers, or tensors of one value or one a head.
    """
    scales = q_scale, k_scale, v_scale
    call = arguments.checked(q, k, v, causal, scale, window, sinks, kv_starts, kv_lengths, page_table, q_starts, scales)
    arguments.refuse_gradients("attention", zip(Call._fields, call, strict=True))
    if torch.compiler.is_compiling():
        output, lse = _attention_op(*call, bool(return_lse))
    else:
        output, lse = attend(call, return_lse)
    results = (output, lse) if return_lse else (output,)
    if q_starts is not None:
        results = tuple(x[0].transpose(0, 1) for x in results)
    return results if return_lse else results[0]


def attend(call: Call, with_lse: bool = False) -> tuple[Tensor, Tensor | None]:
    """`attention`, for arguments that have been checked."""
    output, lse = call.results(with_lse)
    gpu = kernels_for(call.q, call.output_type)
    if output.numel() == 0:
        return output, lse
    if gpu is None:
        plain.attend(call, output, lse)
    elif call.q_starts is None and call.q.shape[2] == 1:
        decode.attend_call(gpu, arguments.for_kernels(call), output, lse)
    elif gpu.has_tensor_cores:
        fused.attend(gpu, arguments.for_kernels(call), output, lse)
    else:
        warnings.warn(f"{gpu.name} has no tensor cores, so PyTorch's products compute attention", stacklevel=3)
        plain.attend(call, output, lse)
    return output, lse


def _two_tensors(output: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return output, output.new_empty(0) if lse is None else lse


_attention_op = torch.library.custom_op(
    "warpsmith::attention",
    lambda *fields: _two_tensors(*attend(Call(*fields[:-1]), fields[-1])),
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, float scale, bool causal, SymInt? window, Tensor? sinks, Tensor? kv_starts, "
    "Tensor? kv_lengths, Tensor? page_table, Tensor? q_starts, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
    "bool with_lse) -> (Tensor, Tensor)",
)
_attention_op.register_fake(lambda *fields: _two_tensors(*Call(*fields[:-1]).results(fields[-1])))
