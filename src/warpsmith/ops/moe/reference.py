"""The MoE layer in plain PyTorch, the usual way: sort the assignments by expert, multiply, and sum each token's."""

import itertools
from collections.abc import Callable

import torch

from warpsmith.formats import Weight, plain
from warpsmith.ops.checks import without_autocast
from warpsmith.ops.linear.reference import matmul
from warpsmith.ops.moe.layer import Experts

# (rows sorted by expert, weight [experts, N, K], where each expert's rows end) -> [rows, N]
GroupedMatmul = Callable[[torch.Tensor, Weight, torch.Tensor], torch.Tensor]


def _expert_by_expert(rows: torch.Tensor, weight: Weight, ends: torch.Tensor) -> torch.Tensor:
    result = rows.new_empty((len(rows), weight.shape[1]))
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if end > start:
            result[start:end] = matmul(rows[start:end], plain(weight[expert], rows.dtype), rows.dtype)
    return result


def _grouped_mm(rows: torch.Tensor, weight: Weight, ends: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.grouped_mm(rows, plain(weight, rows.dtype).mT, offs=ends)


@without_autocast
def reference(
    x: torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    grouped_matmul: GroupedMatmul = _expert_by_expert,
) -> torch.Tensor:
    """The layer's result, not yet rounded to the type of x."""
    (tokens, top_k), (count, hidden, _) = ids.shape, experts.down.shape
    routed = (ids >= 0) & (ids < count)
    owners, order = ids.where(routed, count).flatten().sort(stable=True)  # those with no expert come last
    ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True, out_int32=True)

    def multiply(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
        result = grouped_matmul(rows, weight, ends)
        return result if bias is None else result + bias[owners.clamp(max=count - 1)]

    rows = x[order // top_k]
    gate, up = multiply(rows, experts.gate, experts.gate_bias), multiply(rows, experts.up, experts.up_bias)
    results = multiply(experts.activation(gate, up), experts.down, experts.down_bias)
    by_slot = results[order.argsort()].view(tokens, top_k, hidden)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (by_slot * weights.to(wide)[..., None]).masked_fill_(~routed[..., None], 0).sum(1)


def by_grouped_mm(x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`reference` by PyTorch's grouped GEMM, which never waits for the GPU."""
    return reference(x, experts, ids, weights, _grouped_mm)
