"""Random MoE layers, and their exact results by the definition, one pair at a time."""

import math
from dataclasses import dataclass, field

import torch

import warpsmith as ws
from tests.ops.compare import normal


def activate(name, gate, up, alpha=1.702, limit=7.0):
    if name == "swiglu_oai":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate / (1 + torch.exp(-alpha * gate)) * (up + 1)
    gates = {
        "silu": 1 / (1 + torch.exp(-gate)),
        "gelu": (1 + torch.erf(gate / math.sqrt(2))) / 2,
        "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2,
    }
    return gate * gates[name] * up


@dataclass
class Layer:
    x: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    options: dict = field(default_factory=dict)

    def run(self, **more):
        return ws.moe(self.x, self.gate_up, self.down, self.ids, self.weights, **self.options, **more)

    def exact(self):
        options = dict(self.options)
        name = options.pop("activation", "silu")
        first_bias, second_bias = options.pop("gate_up_bias", None), options.pop("down_bias", None)
        y = torch.zeros(self.x.shape, dtype=torch.float64, device=self.x.device)
        for expert in self.ids.unique().tolist():
            if 0 <= expert < len(self.down):
                tokens, slots = (self.ids == expert).nonzero().T
                both = self.x[tokens].double() @ self.gate_up[expert].double().T
                both += 0 if first_bias is None else first_bias[expert]
                result = activate(name, *both.chunk(2, 1), **options) @ self.down[expert].double().T
                result += 0 if second_bias is None else second_bias[expert]
                y.index_add_(0, tokens, result * self.weights[tokens, slots, None])
        return y


def random_layer(device, tokens, shape=(16, 2, 64, 40), dtype=torch.bfloat16, biased=False, seed=0, **options):
    experts, top_k, hidden, inner = shape
    common = {"dtype": dtype, "device": device, "seed": seed}
    if biased:
        options["gate_up_bias"] = normal(experts, 2 * inner, **common)
        options["down_bias"] = normal(experts, hidden, **common)
    weights, ids = normal(tokens, experts, dtype=torch.float32, device=device, seed=seed).sigmoid().topk(top_k)
    return Layer(
        normal(tokens, hidden, **common),
        normal(experts, 2 * inner, hidden, deviation=hidden**-0.5, **common),
        normal(experts, hidden, inner, deviation=inner**-0.5, **common),
        ids.int(),
        weights,
        options,
    )
