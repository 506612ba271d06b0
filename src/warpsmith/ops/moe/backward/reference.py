"""The layer's gradients in plain PyTorch, expert by expert."""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from warpsmith.formats import plain
from warpsmith.ops.moe.layer import Activation, Experts

Each = TypeVar("Each")


class Gradients(NamedTuple, Generic[Each]):
    """A value for each input that can have a gradient. The gate's rows come before those of up."""

    x: Each
    weights: Each
    gate_up: Each
    down: Each
    gate_up_bias: Each
    down_bias: Each


def reference_gradients(
    dy: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, wanted: Gradients[bool]
) -> Gradients[Tensor | None]:
    (count, hidden, intermediate), wide = experts.down.shape, torch.promote_types(x.dtype, torch.float32)
    d_x, d_weights = x.new_zeros(x.shape, dtype=wide), weights.new_zeros(weights.shape)
    d_gate_up = x.new_zeros((count, 2 * intermediate, hidden)) if wanted.gate_up else None
    d_down = x.new_zeros((count, hidden, intermediate)) if wanted.down else None
    d_gate_up_bias, d_down_bias = x.new_zeros((count, 2 * intermediate)), x.new_zeros((count, hidden))

    for expert in torch.unique(ids[(ids >= 0) & (ids < count)]).tolist():
        tokens, slots = (ids == expert).nonzero().T
        rows, d_result, weight = x[tokens].to(wide), dy[tokens].to(wide), weights[tokens, slots, None].to(wide)
        gate, up, down = (plain(matrix[expert], x.dtype).to(wide) for matrix in experts[:3])
        gate_bias, up_bias, down_bias = (0 if bias is None else bias[expert] for bias in experts[4:])
        gates, ups = rows @ gate.T + gate_bias, rows @ up.T + up_bias
        values, d_values = experts.activation(gates, ups), d_result @ down
        by_gate, by_up = _slopes(experts.activation, gates, ups)
        d_gates, d_ups = weight * d_values * by_gate, weight * d_values * by_up

        d_x.index_add_(0, tokens, d_gates @ gate + d_ups @ up)
        d_weights[tokens, slots] = ((d_values * values).sum(1) + (d_result * down_bias).sum(1)).to(weights.dtype)
        both = torch.cat([d_gates, d_ups], 1)
        d_gate_up_bias[expert], d_down_bias[expert] = both.sum(0), (weight * d_result).sum(0)
        if d_gate_up is not None:
            d_gate_up[expert] = both.T @ rows
        if d_down is not None:
            d_down[expert] = d_result.T @ (weight * values)
    return Gradients(d_x.to(x.dtype), d_weights, d_gate_up, d_down, d_gate_up_bias, d_down_bias)


def _slopes(activation: Activation, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The activation's derivatives by the gate and by up. A custom op runs below autograd, so it cannot ask."""
    aten, (name, alpha, limit) = torch.ops.aten, activation
    if name == "swiglu_oai":
        by_gate = aten.silu_backward(up.clamp(-limit, limit) + 1, alpha * gate.clamp(max=limit))
        return by_gate * (gate <= limit), activation(gate, torch.zeros_like(up)) * (up.abs() <= limit)
    form = "tanh" if name == "gelu_tanh" else "none"
    by_gate = aten.silu_backward(up, gate) if name == "silu" else aten.gelu_backward(up, gate, approximate=form)
    return by_gate, activation(gate, torch.ones_like(up))
