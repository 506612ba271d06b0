"""What the families of MoE kernels have in common on the host."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.jit.sizes import ceil_div
from warpsmith.offload import ExpertTable
from warpsmith.ops.gemm.epilogue import bias_argument
from warpsmith.ops.moe.layer import Constants, Experts
from warpsmith.ops.moe.select import MoeTraits, Plan
from warpsmith.ops.norm import Norm

HERE = Path(__file__).parent

Tensors = tuple[Tensor | None, ...]  # a kernel's struct, each of whose tensors has a row for each token
Prepared = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # of x, ids, weights and the result


class KernelSpec(NamedTuple):
    """All that a plan's kernels are compiled for. Layers that differ only in their weights share it."""

    gpu: jit.Gpu
    layer: MoeTraits
    plan: Plan
    routes: Constants
    activation: str
    out_dtype: torch.dtype

    @property
    def macros(self) -> dict[str, jit.Constant]:
        """The macros of common.cuh. The shape comes last, since the routes' EXPERTS may count a shared one's gate."""
        sizes = {name.upper(): size for name, size in self.layer.shape._asdict().items()}
        return dict(self.routes, ELEMENT=self.layer.dtype, **sizes)


@functools.cache
def kernel_of(spec: KernelSpec, name: str, /, **constants: jit.Constant) -> jit.Kernel:
    return spec.gpu.kernel(HERE / f"{name}.cu", **spec.macros, **constants)


class Launcher(ABC):
    """A plan's kernels, bound to one layer's weights. It holds their addresses, and keeps no tensor alive."""

    max_tokens = 1 << 62  # in one round of launches

    def __init__(
        self, spec: KernelSpec, experts: Experts, table: ExpertTable | None = None, shared: Experts | None = None
    ) -> None:
        """The `table` and the `shared` expert are for a plan that reads offloaded experts in place, or fuses one."""
        self.spec = spec

    def launch(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None = None, scale: float = 1.0) -> None:
        """result = residual + scale * layer(norm(x)), where `output` is (result, residual)."""
        tokens = x.shape[0]
        if tokens <= self.max_tokens:
            self._round(x, routes, output, norm, scale)
            return
        size = ceil_div(tokens, ceil_div(tokens, self.max_tokens))
        for start in range(0, tokens, size):
            self._round(x[start : start + size], _skip(routes, start), _skip(output, start), norm, scale)

    def launch_alone(self, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
        """`launch` with nothing fused."""
        self.launch(x, (ids, weights), (y, None))

    def prepare(self, tokens: int, device: torch.device) -> Prepared:
        """`launch_alone`, for many eager calls with so many tokens."""
        return self.launch_alone

    @abstractmethod
    def _round(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None, scale: float) -> None:
        """`launch` for up to `max_tokens`. There is a `norm` only if the plan fuses it."""


def projections(experts: Experts, table: ExpertTable | None = None) -> tuple[tuple[jit.Argument, ...], jit.Fields]:
    """The weights' arguments for each half: gate, up and the activation's constants, and then down."""
    matrices = table.matrices if table else [formats.describe(matrix)[1] for matrix in experts[:3]]
    gate, up, down = map(jit.Fields.of, matrices, map(bias_argument, experts[4:]))
    return (gate, up, float(experts.activation.alpha), float(experts.activation.limit)), down


def _skip(tensors: Tensors, rows: int) -> Tensors:
    return tuple(None if tensor is None else tensor[rows:] for tensor in tensors)
