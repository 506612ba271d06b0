"""The bytes that an MoE layer must move over the memory bus, however its work is scheduled."""

import torch


def distinct_experts(ids: torch.Tensor, experts: int) -> int:
    """How many experts `ids` selects. An id outside 0..experts-1 selects none."""
    return len(torch.unique(ids[(ids >= 0) & (ids < experts)]))


def expected_experts(tokens: int, experts: int, top_k: int) -> float:
    """The mean of `distinct_experts` when each token chooses uniformly. Trained routers repeat more."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


def expert_bytes(hidden: int, inner: int, weight_bytes: float) -> float:
    """One expert's gate, up and down matrices, at `weight_bytes` a weight."""
    return 3 * inner * hidden * weight_bytes


def moe_bytes(
    tokens: int,
    distinct: float,
    hidden: int,
    inner: int,
    dtype: torch.dtype,
    *,
    weight_bytes: float | None = None,
    biases: bool = False,
) -> float:
    """The bytes of each routed expert once, the input and the output. Weights are in `dtype` without `weight_bytes`."""
    expert = expert_bytes(hidden, inner, weight_bytes or dtype.itemsize)
    if biases:
        expert += (2 * inner + hidden) * dtype.itemsize
    return distinct * expert + 2 * tokens * hidden * dtype.itemsize
