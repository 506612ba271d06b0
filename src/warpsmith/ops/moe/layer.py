"""An MoE layer as the kernels need it: its weights, its activation, and where they find its routing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.offload import ExpertTable
from warpsmith.ops.moe.select import Caller, MoeTraits, Shape
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing

Halves = Tensor | tuple[Tensor, Tensor]  # of gate and up: one tensor with the gate's rows first, or a pair
WeightHalves = Weight | tuple[Weight, Weight]
Constants = tuple[tuple[str, jit.Constant], ...]

SHARED_GATE = Routing(1, "sigmoid", renormalize=False)  # the routing of a shared expert that has a gate
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")


class Activation(NamedTuple):
    """`alpha` and `limit` belong to gpt-oss's clamped SwiGLU, "swiglu_oai"."""

    name: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.name == "silu":
            return functional.silu(gate) * up
        if self.name == "swiglu_oai":
            gate = gate.clamp(max=self.limit)
            return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)
        return functional.gelu(gate, approximate="tanh" if self.name == "gelu_tanh" else "none") * up


class Experts(NamedTuple):
    gate: Weight  # [experts, intermediate, hidden]
    up: Weight  # [experts, intermediate, hidden]
    down: Weight  # [experts, hidden, intermediate]
    activation: Activation = Activation()
    gate_bias: Tensor | None = None  # [experts, intermediate]
    up_bias: Tensor | None = None  # [experts, intermediate]
    down_bias: Tensor | None = None  # [experts, hidden]

    def traits(self, top_k: int, dtype: torch.dtype, caller: Caller = Caller.PUBLIC) -> MoeTraits:
        (count, hidden, intermediate), matrices = self.down.shape, self[:3]
        readers = tuple(formats.describe(matrix)[0] for matrix in matrices)
        plain = all(isinstance(w, Tensor) and w.dtype == torch.bfloat16 and formats.is_aligned(w) for w in matrices)
        return MoeTraits(Shape(count, top_k, hidden, intermediate), readers, dtype, caller, plain)


@dataclass(frozen=True, eq=False)
class MoeLayer:
    """Experts and the router that chooses among them. A dense MLP is one expert and no router.

    `feed_forward` remembers where the weights are. Their values may change in place, but their storage must not.
    """

    experts: Experts
    router: Weight | None = None  # [experts, hidden]
    routing: Routing | None = None
    table: ExpertTable | None = None  # if the experts do not all fit on the GPU
    router_bias: Tensor | None = None  # [experts]
    router_norm: Norm | None = None  # if it is not that of the experts
    memo: dict[tuple[object, ...], Any] = field(default_factory=dict, init=False, repr=False)  # of `feed_forward`


class Routes(NamedTuple):
    """Where the kernels find the routing: `GivenRoutes` or `DecodeRoutes`, and the macros that describe it."""

    argument: tuple[Tensor | None, ...]
    constants: Constants

    @staticmethod
    def given(ids: Tensor, weights: Tensor) -> "Routes":
        constants = ("FUSED_TOP_K", 0), ("ID", ids.dtype), ("WEIGHT", weights.dtype)
        return Routes((ids.contiguous(), weights.contiguous()), constants)

    @staticmethod
    def from_logits(logits: Tensor, routing: Routing) -> "Routes":
        """The routing of a plan that fuses the top-k. After the experts' logits may come a shared expert's gate."""
        constants = ("FUSED_TOP_K", 1), ("LOGITS", logits.shape[1]), *routing.constants(logits.dtype, logits.shape[1])
        return Routes((logits, routing.bias_argument(), None), constants)

    @staticmethod
    def from_scores(scores: Tensor, routing: Routing, stream: Tensor, epsilon: float) -> "Routes":
        """The same from a `FoldedRouter`, whose scores still lack the division by the RMS of the residual `stream`."""
        argument, constants = Routes.from_logits(scores, routing)
        return Routes((*argument[:2], stream), (*constants, ("STREAM_EPSILON", float(epsilon))))


DENSE_ROUTES = Routes((None, None), (("FUSED_TOP_K", 0), ("ID", torch.int32), ("WEIGHT", torch.float32)))


def halves(value: Halves | WeightHalves) -> tuple[Any, ...]:
    """The gate's part and the up projection's, as views."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Tensor):
        return value.chunk(2, 1)
    return value[:, : value.shape[1] // 2], value[:, value.shape[1] // 2 :]
