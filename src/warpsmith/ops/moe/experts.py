"""The weights of an MoE layer, and its activation."""

from typing import NamedTuple

import torch
from torch.nn import functional

from warpsmith.formats import Weight
from warpsmith.offload.table import ExpertTable
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")


class Activation(NamedTuple):
    """`alpha` and `limit` belong to gpt-oss's clamped SwiGLU, "swiglu_oai"."""

    name: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.name == "silu":
            return functional.silu(gate) * up
        if self.name == "swiglu_oai":
            gate = gate.clamp(max=self.limit)
            return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)
        return functional.gelu(gate, approximate="tanh" if self.name == "gelu_tanh" else "none") * up


class Experts(NamedTuple):
    gate: Weight  # [experts, inner, hidden]
    up: Weight  # [experts, inner, hidden]
    down: Weight  # [experts, hidden, inner]
    activation: Activation = Activation()
    gate_bias: torch.Tensor | None = None  # [experts, inner]
    up_bias: torch.Tensor | None = None  # [experts, inner]
    down_bias: torch.Tensor | None = None  # [experts, hidden]


class MoeLayer(NamedTuple):
    """Experts and what chooses among them. A dense MLP is one expert and no router."""

    experts: Experts
    router: Weight | None = None  # [experts, hidden]
    routing: Routing | None = None
    table: ExpertTable | None = None  # if the experts do not all fit on the GPU
    router_bias: torch.Tensor | None = None  # [experts]
    router_norm: Norm | None = None  # if it is not that of the experts
