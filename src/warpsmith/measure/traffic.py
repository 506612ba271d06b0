"""The one count of bytes: what must cross the memory bus, however the work is scheduled."""

import torch


def distinct_experts(ids: torch.Tensor, experts: int) -> int:
    """How many experts `ids` selects. An id outside 0..experts-1 selects none."""
    return len(torch.unique(ids[(ids >= 0) & (ids < experts)]))


def expected_experts(tokens: int, experts: int, top_k: int) -> float:
    """The mean of `distinct_experts` when each token chooses uniformly. Trained routers repeat more."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


def expert_bytes(hidden: int, inner: int, dtype: torch.dtype) -> int:
    """One expert's gate, up and down matrices."""
    return 3 * inner * hidden * dtype.itemsize


def moe_bytes(tokens: int, distinct: float, hidden: int, inner: int, dtype: torch.dtype) -> float:
    """An MoE layer: each routed expert once, the input and the output."""
    return distinct * expert_bytes(hidden, inner, dtype) + 2 * tokens * hidden * dtype.itemsize
