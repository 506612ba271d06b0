"""The random inputs of `bench moe`, the bytes that a call on them must move, and its right answer."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.shapes import LayerShape
from warpsmith.formats import Weight
from warpsmith.formats.samples import exact_values, file_bytes, random_weight

DTYPE = torch.bfloat16

# A lap reads at least this much on a GPU: about a millisecond, which hides the start of a graph's replay.
_LAP_BYTES = 3 << 30
_MAX_CALLS_A_LAP = 64

_BIAS_DEVIATION = 0.25  # beside products of deviation 1: enough that to drop a bias counts as a wrong answer
_OAI_ALPHA, _OAI_LIMIT = 1.702, 7.0


class Experts(NamedTuple):
    gate_up: Weight
    down: Weight
    activation: str
    biases: dict[str, Tensor]  # by the keywords of `ws.moe`


class Inputs(NamedTuple):
    """The arguments of one call, the same tensors for every contender."""

    x: Tensor
    experts: Experts
    ids: Tensor
    weights: Tensor

    def bound(self, layer: Callable[..., Tensor]) -> Callable[[], Tensor]:
        """A layer with SiLU and no biases gets no keywords, which peers do not take."""
        gate_up, down, activation, biases = self.experts
        named = {} if activation == "silu" else {"activation": activation}
        return functools.partial(layer, self.x, gate_up, down, self.ids, self.weights, **named, **biases)


def traffic(shape: LayerShape, format: str, tokens: int, distinct: float) -> float:
    size = file_bytes(format)
    return measure.moe_bytes(tokens, distinct, shape.hidden, shape.inner, DTYPE, weight_bytes=size, biases=shape.biases)


def operations(shape: LayerShape, tokens: int) -> int:
    return 2 * tokens * shape.top_k * 3 * shape.hidden * shape.inner


def random_layers(shape: LayerShape, format: str, generator: torch.Generator) -> list[Experts]:
    """Enough of them that, taken in turn, none is still in the cache."""
    sizes = {"gate_up": (2 * shape.inner, shape.hidden), "down": (shape.hidden, shape.inner)}

    def bias(rows: int) -> Tensor:
        empty = torch.empty(shape.experts, rows, dtype=DTYPE, device=generator.device)
        return empty.normal_(std=_BIAS_DEVIATION, generator=generator)

    def layer() -> Experts:
        gate_up, down = (random_weight((shape.experts, *size), format, generator) for size in sizes.values())
        biases = {f"{name}_bias": bias(rows) for name, (rows, _) in sizes.items() if shape.biases}
        return Experts(gate_up, down, shape.activation, biases)

    count = measure.sets_to_stay_cold(int(traffic(shape, format, 1, shape.top_k)), generator.device)
    return [layer() for _ in range(count)]


def random_calls(
    shape: LayerShape, format: str, tokens: int, layers: list[Experts], generator: torch.Generator
) -> list[Inputs]:
    """One lap: whole rotations over the layers, with new tokens and uniform routing in every call."""
    device = generator.device
    if device.type == "cuda":
        each = traffic(shape, format, tokens, measure.expected_experts(tokens, shape.experts, shape.top_k))
        layers = layers * math.ceil(min(_LAP_BYTES / each, _MAX_CALLS_A_LAP) / len(layers))
    draw = functools.partial(torch.randn, generator=generator, device=device)
    calls = []
    for experts in layers:
        logits, ids = draw(tokens, shape.experts).topk(shape.top_k)
        calls.append(Inputs(draw(tokens, shape.hidden).to(DTYPE), experts, ids.int(), logits.softmax(-1)))
    return calls


def in_float32(inputs: Inputs) -> Tensor:
    """The yardstick for errors. Beyond a format's Python decoder it shares no code with any contender."""
    x, (gate_up, down, activation, biases), ids, weights = inputs

    def product(rows: Tensor, weight: Weight, bias: str, expert: int) -> Tensor:
        result = rows @ exact_values(weight[expert]).T
        return result + biases[bias][expert] if biases else result

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in torch.unique(ids).tolist():
        token, slot = torch.where(ids == expert)
        gate, up = product(x[token].float(), gate_up, "gate_up_bias", expert).chunk(2, dim=-1)
        outputs = product(_ACTIVATIONS[activation](gate, up), down, "down_bias", expert)
        total.index_add_(0, token, outputs * weights[token, slot, None])
    return total


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=_OAI_LIMIT)
    return gate * torch.sigmoid(_OAI_ALPHA * gate) * (up.clamp(-_OAI_LIMIT, _OAI_LIMIT) + 1)


_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "swiglu_oai": _swiglu_oai,
}
