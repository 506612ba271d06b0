"""The MoE layer for many tokens, by the grouped GEMM or the SIMT GEMM: a sort, two GEMMs, and a sum over the slots."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div, power_of_two
from warpsmith.offload import ExpertTable
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.ops.gemm import simt_gemm
from warpsmith.ops.gemm.epilogue import bias_argument
from warpsmith.ops.gemm.gemm import (
    GemmConfig,
    GemmKernel,
    GemmShape,
    cp_async_loader,
    gemm_kernel,
    loader_of,
    tuned_gemm,
)
from warpsmith.ops.moe.launcher import HERE, KernelSpec, Launcher, Tensors, kernel_of, projections
from warpsmith.ops.moe.layer import Experts
from warpsmith.ops.norm import Norm

# The most memory for the experts' outputs, before they are combined. More tokens take more rounds.
EXPERT_OUT_BYTES, SIMT_EXPERT_OUT_BYTES = 512 << 20, 128 << 20

_SORT_COUNTERS = 4096  # of `moe_sort`, one for each warp and expert
_COMBINE_THREADS = 4 * WARP
_SHORT_TILE, _TALL_TILE = 64, 128  # assignments
_MAX_SIMT_ASSIGNMENTS = 1 << 16  # in a round, which keeps its tiles within the second dimension of a grid
_NO_PROJECTION = (0,) * 7


# ---- Before and after the GEMMs


class SortedAssignments(NamedTuple):
    """The struct of common.cuh."""

    assignments: Tensor
    starts: Tensor
    tiles: Tensor
    tile_count: Tensor
    tile_counter: Tensor

    @property
    def max_tiles(self) -> int:
        return self.tiles.shape[0] // 3


def moe_sort(spec: KernelSpec, x: Tensor, routes: jit.Argument, tile_tokens: int) -> SortedAssignments:
    """Sorts the assignments of x's tokens by expert, and cuts them into tiles."""
    experts, top_k, _, _ = spec.layer.shape
    assignments = x.shape[0] * top_k
    tiles = assignments // tile_tokens + min(experts, assignments)  # an expert's last may be partly filled
    sizes = [assignments, experts + 1, 3 * tiles, 1, 1]
    order = SortedAssignments(*x.new_empty(sum(sizes), dtype=torch.int32).split_with_sizes(sizes))
    warps = power_of_two(_SORT_COUNTERS / experts, 32)
    blocks = min(ceil_div(assignments, warps * WARP), spec.gpu.num_sms)
    kernel = kernel_of(spec, "moe_sort", WARPS=warps, TILE_TOKENS=tile_tokens)
    kernel.launch(blocks, warps * WARP, routes, assignments, order)
    return order


def moe_combine(
    spec: KernelSpec,
    expert_out: Tensor,
    routes: jit.Argument,
    output: Tensors,
    scale: float,
    down: jit.Fields | None = None,
) -> None:
    """Adds up the slots of [tokens, top_k, hidden]. With `down`, they still lack their bias and routing weight."""
    types = {"OUTPUT": spec.out_dtype, "EXPERT_OUTPUT": expert_out.dtype}
    kernel = kernel_of(spec, "moe_combine", THREADS=_COMBINE_THREADS, WEIGHTED=down is None, **types)
    grid = expert_out.shape[0], ceil_div(spec.layer.shape.hidden, DIMENSION_MULTIPLE * _COMBINE_THREADS)
    kernel.launch(grid, _COMBINE_THREADS, expert_out, routes, down or _NO_PROJECTION, output, scale)


# ---- Grouped GEMM


class GroupedGemmLauncher(Launcher):
    """The GEMMs run on the tensor cores, and have a row of M for each assignment. The backward pass extends it."""

    def __init__(
        self, spec: KernelSpec, experts: Experts, table: ExpertTable | None = None, shared: Experts | None = None
    ) -> None:
        super().__init__(spec, experts)
        gpu, (count, top_k, hidden, intermediate), readers = spec.gpu, spec.layer.shape, spec.layer.readers
        # An expert's output may pass FP16's range where the residual stream does not.
        self._expert_out_dtype = torch.bfloat16 if spec.layer.dtype == torch.bfloat16 else torch.float32
        self.max_tokens = max(1, EXPERT_OUT_BYTES // (self._expert_out_dtype.itemsize * hidden * top_k))

        assignments = int(spec.plan.bucket) * top_k
        self.block_m = _SHORT_TILE if assignments < _SHORT_TILE * count else _TALL_TILE
        self._groups, self._group_rows = min(count, assignments), ceil_div(assignments, count)
        self._first = self.config(
            "grouped_gemm_gate_up", readers[0].title, readers[0].is_quantized, intermediate, paired=True
        )
        self._second = self.config("grouped_gemm_down", readers[2].title, readers[2].is_quantized, hidden)
        self._gate, self._up = (loader_of(gpu, matrix, self._first.block_n // 2) for matrix in experts[:2])
        self._down = loader_of(gpu, experts.down, self._second.block_n)
        self._biases = [jit.Fields.of(bias_argument(bias)) for bias in experts[4:]]
        self.activation_constants = float(experts.activation.alpha), float(experts.activation.limit)

    def _round(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None, scale: float) -> None:
        order = moe_sort(self.spec, x, routes, self.block_m)
        intermediate = self.gate_up(x, order)
        a, b, expert_out = loader_of(self.spec.gpu, intermediate, self.block_m), self._down, self.new_expert_out(x)
        types = {"INTERMEDIATE_LOADER": a.name, "DOWN_LOADER": b.name, "EXPERT_OUTPUT": expert_out.dtype}
        kernel = grouped_kernel(self.spec, "grouped_gemm_down", self._second, b.dequantizes, **types)
        tiles = max_tiles(kernel, order, self.spec.layer.shape.hidden)
        kernel.launch(tiles, a.argument, b.argument, order, routes, self._biases[2], expert_out)
        moe_combine(self.spec, expert_out, routes, output, scale)

    def gate_up(self, x: Tensor, order: SortedAssignments, activated: bool = True) -> Tensor:
        """A row for each sorted assignment: its intermediate values, or else its gates and then its ups."""
        spec, gate, up, (_, top_k, _, n) = self.spec, self._gate, self._up, self.spec.layer.shape
        result = x.new_empty((order.assignments.shape[0], n if activated else 2 * n))
        types = {"GATE_LOADER": gate.name, "UP_LOADER": up.name, "ACTIVATION": spec.activation}
        dequantizes = gate.dequantizes or up.dequantizes
        kernel = grouped_kernel(spec, "grouped_gemm_gate_up", self._first, dequantizes, ACTIVATED=activated, **types)
        operands = cp_async_loader(x, order.assignments, top_k).argument, gate.argument, up.argument
        epilogue = self._biases[0], self._biases[1], *self.activation_constants, result
        kernel.launch(max_tiles(kernel, order, 2 * n), *operands, order, *epilogue)
        return result

    def new_expert_out(self, x: Tensor) -> Tensor:
        _, top_k, hidden, _ = self.spec.layer.shape
        return x.new_empty((x.shape[0], top_k, hidden), dtype=self._expert_out_dtype)

    def config(self, kernel: str, operand: str, quantized: bool, n: int, paired: bool = False) -> GemmConfig:
        """The config of a grouped GEMM with `n` columns. `operand` names its weights in the tuning key."""
        key = f"{operand} {'x'.join(map(str, self.spec.layer.shape))}"
        shape = GemmShape(self._groups, self._group_rows, n, paired)
        return tuned_gemm(self.spec.gpu, kernel, key, shape, quantized, self.block_m)


@functools.cache
def grouped_kernel(
    spec: KernelSpec, name: str, config: GemmConfig, dequantizes: bool, /, **constants: jit.Constant
) -> GemmKernel:
    common = {name: value for name, value in spec.macros.items() if name != "ELEMENT"}
    return gemm_kernel(spec.gpu, HERE / f"{name}.cu", config, spec.layer.dtype, dequantizes, **common, **constants)


def max_tiles(kernel: GemmKernel, order: SortedAssignments, n: int) -> int:
    return order.max_tiles * ceil_div(n, kernel.config.block_n)


# ---- SIMT GEMM


class SimtGemmLauncher(Launcher):
    """The same without tensor cores. The experts' outputs stay in FP32."""

    def __init__(
        self, spec: KernelSpec, experts: Experts, table: ExpertTable | None = None, shared: Experts | None = None
    ) -> None:
        super().__init__(spec, experts)
        (_, top_k, hidden, _), readers, dtype = spec.layer.shape, spec.layer.readers, spec.layer.dtype
        self.max_tokens = max(1, min(_MAX_SIMT_ASSIGNMENTS, SIMT_EXPERT_OUT_BYTES // (4 * hidden)) // top_k)
        self._first = first = simt_gemm.Math.of(readers[:2], dtype, spec.plan.dp4a[0])
        self._second = second = simt_gemm.Math.of(readers[2:], dtype, spec.plan.dp4a[1])
        self._tile_tokens = min(first.tile_tokens, second.tile_tokens)
        self._gate_up_kernel = kernel_of(
            spec,
            "simt_gate_up",
            MATH=first.name,
            DOWN_MATH=second.name,
            GATE_READER=first.readers[0].name,
            UP_READER=first.readers[1].name,
            ACTIVATION=spec.activation,
            TILE_TOKENS=self._tile_tokens,
        )
        types = {"MATH": second.name, "READER": second.readers[0].name}
        self._down_kernel = kernel_of(spec, "simt_down", TILE_TOKENS=self._tile_tokens, **types)
        self._gate_up, self._down = projections(experts)

    def _round(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None, scale: float) -> None:
        spec, tokens, (_, top_k, hidden, n) = self.spec, x.shape[0], self.spec.layer.shape
        intermediate = self._second.empty(x, tokens * top_k * n)
        expert_out = x.new_empty((tokens, top_k, hidden), dtype=torch.float32)

        order = moe_sort(spec, x, routes, self._tile_tokens)
        activations = self._first.activations(spec.gpu, x)
        grid = ceil_div(n, simt_gemm.BLOCK_ROWS // 2), order.max_tiles
        self._gate_up_kernel.launch(grid, simt_gemm.THREADS, activations, order, *self._gate_up, intermediate)
        grid = ceil_div(hidden, simt_gemm.BLOCK_ROWS), order.max_tiles
        self._down_kernel.launch(grid, simt_gemm.THREADS, intermediate, order, self._down, expert_out)
        moe_combine(spec, expert_out, routes, output, scale, self._down)
