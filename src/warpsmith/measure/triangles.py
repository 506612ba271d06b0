"""Triangular masks, which hide whole tiles of a product, so that a kernel can skip them."""

from collections.abc import Callable
from typing import Literal

import torch

from warpsmith.measure.calls import Call

Kind = Literal["keeps", "hides", "bias"]

_SMALLEST_SIDE = 8  # a smaller triangle of zeros could be chance
_HIDING_BIAS = -1e4  # the mildest of the usual stand-ins for minus infinity

_VISIBLE: dict[Kind, Callable[[torch.Tensor], torch.Tensor]] = {
    "keeps": lambda mask: mask != 0,
    "hides": lambda mask: mask == 0,
    "bias": lambda mask: mask > _HIDING_BIAS if mask.is_floating_point() else torch.ones_like(mask, dtype=torch.bool),
}


def causal_share(queries: int, keys: int) -> float:
    """The share of the scores on and below the diagonal: a half, and a little more."""
    side = min(queries, keys)
    return (side * (side + 1) / 2 + (queries - side) * keys) / max(queries * keys, 1)


def visible_share(mask: torch.Tensor, kind: Kind) -> float:
    """What `mask` leaves visible if it hides a corner up to the diagonal, as a window does too. Otherwise 1."""
    if mask.ndim < 2 or min(mask.shape[-2:]) < _SMALLEST_SIDE or not mask.numel():
        return 1.0
    is_visible = _VISIBLE[kind]
    if is_visible(mask[..., 0, -1]).any() and is_visible(mask[..., -1, 0]).any():  # spares most tensors a full pass
        return 1.0
    visible, (rows, columns) = is_visible(mask), mask.shape[-2:]
    if visible.triu(1 + max(columns - rows, 0)).any() and visible.tril(-1 - max(rows - columns, 0)).any():
        return 1.0
    return int(visible.count_nonzero()) / visible.numel() or 1.0  # all zeros is an accumulator, not a mask


def share_kept(call: Call, operand: torch.Tensor) -> float:
    """The share of `operand` that survives this call, if it applies a triangular mask. Otherwise 1."""
    if call.name in ("tril", "triu"):
        kept = torch.ones(operand.shape[-2:], dtype=torch.bool, device=operand.device)
        kept = getattr(kept, call.name)(call.arguments.get("diagonal", 0))
        return int(kept.count_nonzero()) / max(kept.numel(), 1)
    if call.name == "masked_fill" and operand is call["self"]:
        return visible_share(call["mask"], "hides")
    if call.name == "where" and operand is not call["condition"]:
        return visible_share(call["condition"], "keeps" if operand is call["self"] else "hides")
    if call.name in ("add", "mul"):
        masks = (mask for mask in call.operands if mask is not operand)
        return min((visible_share(mask, "bias" if call.name == "add" else "keeps") for mask in masks), default=1.0)
    return 1.0
