"""`attention` as one of transformers' attention functions."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.integrations.masks import Mask, unsupported
from warpsmith.ops.attention.api import attention

# Options with which some families change the result. So does any that a family's own eager attention takes by name.
# The rest of what they pass is for other functions.
REFUSED = ("softcap", "position_bias", "head_mask", "indices", "block_indices")


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, tokens, width], and the result is [batch, tokens, heads, width]."""
    if dropout:
        raise unsupported("dropout")
    for name in REFUSED + _eager_parameters(type(module).__module__):
        if options.get(name) is not None:
            raise unsupported(f"{type(module).__name__}'s {name}")
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = Mask(bool(causal), window=sliding_window)
    if not isinstance(attention_mask, Mask):
        raise unsupported(f"a mask that is given whole, as this one of shape {list(attention_mask.shape)} is")
    if attention_mask.keys not in (None, key.shape[2]):
        raise unsupported(f"{type(module).__name__}, which has other keys than its mask was made for")
    if options.get("cu_seq_lens_q") is not None:
        attention_mask = _packed(attention_mask, options["cu_seq_lens_q"], query, key)
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (query, key, value))
    compute = _WithoutBackward.apply if torch.is_grad_enabled() else _attend
    return compute(query, key, value, s_aux, attention_mask, scaling).contiguous(), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _eager_parameters(modeling: str) -> tuple[str, ...]:
    eager = getattr(sys.modules.get(modeling), "eager_attention_forward", None)
    if eager is None:
        return ()
    code = inspect.unwrap(eager).__code__
    return tuple(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _packed(mask: Mask, starts: Tensor, query: Tensor, key: Tensor) -> Mask:
    """Sequences whose bounds the caller gives, as for FlashAttention. transformers' mask may know nothing of them."""
    if mask.kv_starts is not None or mask.kv_lengths is not None or query.shape[2] != key.shape[2]:
        raise unsupported("cu_seq_lens_q together with an attention_mask or with cached keys")
    return mask._replace(packed_starts=starts.to(query.device))


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Mask, scale: float | None) -> Tensor:
    options: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "scale": scale, "sinks": sinks}
    if mask.packed_starts is not None:
        tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        output: Tensor = attention(*tokens, q_starts=mask.packed_starts, **options)
        return output.view(q.shape[0], q.shape[2], *output.shape[1:])
    q, k, v = _in_order(q, mask.query_order), _in_order(k, mask.key_order), _in_order(v, mask.key_order)
    output = attention(q, k, v, kv_starts=mask.kv_starts, kv_lengths=mask.kv_lengths, **options)
    return _in_order(output, None if mask.query_order is None else mask.query_order.argsort(1)).transpose(1, 2)


def _in_order(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.take_along_dim(order[:, None, :, None], dim=2)


class _WithoutBackward(torch.autograd.Function):
    """A model's weights require gradients even when nobody wants them, so the error waits until someone does."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        return _attend(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise ArgumentError('attn_implementation="warpsmith" has no backward pass. Train with "sdpa" or "eager".')
