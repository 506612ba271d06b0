"""The MoE layer in plain PyTorch, the usual way: sort the pairs by expert, multiply, and sum each token's."""

from collections.abc import Callable

import torch

from warpsmith.ops.moe.experts import Experts

# (rows sorted by expert, weight [experts, N, K], where each expert's rows end) -> [rows, N]
GroupedProduct = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def expert_by_expert(rows: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    result = rows.new_empty((len(rows), weight.shape[1]))
    start = 0
    for expert, end in enumerate(ends.tolist()):
        if end == start + 1:  # PyTorch's matrix-vector product is the quicker
            torch.mv(weight[expert], rows[start], out=result[start])
        elif end > start:
            torch.mm(rows[start:end], weight[expert].T, out=result[start:end])
        start = end
    return result


def all_at_once(rows: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.grouped_mm(rows, weight.mT, offs=ends)


def reference(
    x: torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    product: GroupedProduct = expert_by_expert,
) -> torch.Tensor:
    """The layer's result, not yet rounded to the type of x."""
    (tokens, top_k), (count, hidden, _) = ids.shape, experts.down.shape
    routed = (ids >= 0) & (ids < count)
    owners, order = ids.where(routed, count).flatten().sort(stable=True)  # pairs with no expert come last
    ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True, out_int32=True)

    def multiply(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        result = product(rows, weight, ends)
        return result if bias is None else result + bias[owners.clamp(max=count - 1)]

    rows = x[order // top_k]
    gate, up = multiply(rows, experts.gate, experts.gate_bias), multiply(rows, experts.up, experts.up_bias)
    results = multiply(experts.activation(gate, up), experts.down, experts.down_bias)
    by_slot = results[order.argsort()].view(tokens, top_k, hidden)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (by_slot * weights.to(wide)[..., None]).masked_fill_(~routed[..., None], 0).sum(1)
