"""The MoE layer for few tokens, by the GEMV or the skinny GEMM. Each is two launches: gate and up, and then down."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import ceil_div, power_of_two
from warpsmith.offload import ExpertTable
from warpsmith.offload.table import NO_TABLE
from warpsmith.ops.gemm.config import (
    MAX_SKINNY_LOADS,
    MAX_SMEM_FLOATS,
    MMA_ROWS,
    GemvConfig,
    SkinnyConfig,
    even_batch,
    gemv_heuristic,
    lines_of,
    macros,
    tuned_gemv,
    tuned_skinny,
    tuning_key,
)
from warpsmith.ops.gemm.epilogue import bias_argument
from warpsmith.ops.moe.launcher import KernelSpec, Launcher, Prepared, Tensors, kernel_of, projections
from warpsmith.ops.moe.layer import Experts
from warpsmith.ops.moe.select import Bucket, SharedTraits, skinny_assignments
from warpsmith.ops.norm import Norm, input_arguments

_OUT_BYTES = 64  # of skinny_down's shared memory, for each assignment that a launch can take
_NO_MATRIX, _NO_BIAS = (None, None, 0, 0), bias_argument(None)
_NO_SHARED = jit.Fields.of(*(_NO_MATRIX, _NO_BIAS) * 2), jit.Fields.of(_NO_MATRIX)

Arguments = tuple[jit.Argument, ...]


class Half(NamedTuple):
    """One of a layer's two launches."""

    kernel: jit.Kernel
    threads: int
    row_blocks: int
    shared_bytes: int = 0


def _widest(gate: Reader, up: Reader) -> Reader:
    return max(gate, up, key=lambda reader: reader.bits)


# ---- GEMV


class GemvLauncher(Launcher):
    """Each assignment reads its expert, and the intermediate values stay in FP32."""

    def __init__(
        self, spec: KernelSpec, experts: Experts, table: ExpertTable | None = None, shared: Experts | None = None
    ) -> None:
        super().__init__(spec, experts)
        self._halves, self._intermediate = self._compile(spec), spec.layer.shape.intermediate
        self._slots = spec.layer.shape.top_k + fused_shared(spec).slots
        self._gate_up, self._down = projections(experts, table)
        self._table = table.argument if table else NO_TABLE
        self._shared = _shared_arguments(shared, self._intermediate) if shared else _NO_SHARED

    @staticmethod
    def _compile(spec: KernelSpec) -> tuple[Half, Half]:
        return _gemv_halves(spec)

    def prepare(self, tokens: int, device: torch.device) -> Prepared:
        """The host may take longer than these kernels, so each call writes only the addresses that change."""
        x, ids, weights, y, intermediate = map(jit.Later, range(5))
        launches = self._launches(tokens, (x, None, 0.0), intermediate, (ids, weights), (y, None), 1.0)
        first, second = (
            half.kernel.prepare(grid, half.threads, *arguments, shared=half.shared_bytes)
            for half, grid, arguments in launches
        )
        new_floats = torch.empty(0, dtype=torch.float32, device=device).new_empty  # quicker than naming the type
        values = tokens * self._slots * self._intermediate

        def launch(x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
            tensors = x, ids, weights, y, new_floats(values)
            first(tensors)
            second(tensors)

        return launch

    def _round(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None, scale: float) -> None:
        tokens = x.shape[0]
        intermediate = x.new_empty(tokens * self._slots * self._intermediate, dtype=torch.float32)
        launches = self._launches(tokens, input_arguments(x, norm), intermediate, routes, output, scale)
        for half, grid, arguments in launches:
            half.kernel.launch(grid, half.threads, *arguments, shared=half.shared_bytes)

    def _launches(
        self, tokens: int, x: Arguments, intermediate: jit.Argument, routes: Arguments, output: Arguments, scale: float
    ) -> Iterator[tuple[Half, tuple[int, int, int], Arguments]]:
        """Each launch's kernel, grid and arguments."""
        (gate_up, down), table, shared = self._halves, self._table, self._shared
        grid = tokens * self._slots, gate_up.row_blocks, 1
        yield gate_up, grid, (*x, routes, *self._gate_up, intermediate, table, shared[0])
        yield down, (tokens, down.row_blocks, 1), (intermediate, routes, self._down, output, scale, table, shared[1])


def fused_shared(spec: KernelSpec) -> SharedTraits:
    """The fused shared expert, which has no slots if there is none."""
    layer = spec.layer
    return layer.shared if layer.shared and spec.plan.fuses_shared else SharedTraits(0, layer.readers)


def _shared_arguments(shared: Experts, intermediate: int) -> tuple[jit.Fields, jit.Fields]:
    """Its argument for each half. In the first, the rows of each of its slots are like one expert."""
    gate, up, down = (formats.describe(matrix)[1] for matrix in shared[:3])
    by_slots = (((codes, headers, intermediate * stride, stride), _NO_BIAS) for codes, headers, _, stride in (gate, up))
    return jit.Fields.of(*by_slots), jit.Fields.of(down)


@functools.cache
def _gemv_halves(spec: KernelSpec) -> tuple[Half, Half]:
    layer, normed, (slots, shared) = spec.layer, spec.plan.fuses_norm, fused_shared(spec)
    (gate, up), (shared_gate, shared_up) = formats.in_step(layer.readers[:2]), formats.in_step(shared[:2])
    down = layer.readers[2]
    first, second = _gemv_configs(spec, _widest(gate, up), down, slots)
    common = {"OFFLOADED": layer.offloaded, "SHARED_SLOTS": slots}
    gate_up_kernel = kernel_of(
        spec,
        "gemv_gate_up",
        GATE_READER=gate.name,
        UP_READER=up.name,
        SHARED_GATE_READER=shared_gate.name,
        SHARED_UP_READER=shared_up.name,
        ACTIVATION=spec.activation,
        INPUT=torch.float32 if normed else layer.dtype,
        NORMED=normed,
        **common,
        **macros(first),
    )
    readers = {"READER": down.name, "SHARED_READER": shared[2].widened(down.vec).name}
    down_kernel = kernel_of(spec, "gemv_down", OUTPUT=spec.out_dtype, **readers, **common, **macros(second))
    return (
        Half(gate_up_kernel, first.threads, ceil_div(layer.shape.intermediate, first.block_rows)),
        Half(down_kernel, second.threads, ceil_div(layer.shape.hidden, second.block_rows)),
    )


def _gemv_configs(spec: KernelSpec, gate_up: Reader, down: Reader, shared_slots: int) -> tuple[GemvConfig, GemvConfig]:
    gpu, routed, normed = spec.gpu, spec.layer.shape, spec.plan.fuses_norm
    shape = routed._replace(top_k=routed.top_k + shared_slots)
    hidden, values = shape.hidden, shape.top_k * shape.intermediate  # a token's, in all its slots

    first = gemv_heuristic(gpu, values, hidden, gate_up, normed=normed, matrices=2)
    if shared_slots == 1 and first.rows == first.warps_per_row == 1:  # the grid is one wave, and must stay one
        first = first._replace(warps=first.warps + 1)
    second = gemv_heuristic(gpu, hidden, routed.top_k * shape.intermediate, down)  # the shared slots are a second loop
    second = second._replace(smem_input=second.smem_input and values <= MAX_SMEM_FLOATS)
    if gpu.arch.startswith("gfx") and down.is_quantized and second.rows > 2:  # with three loads a row, clang spills
        second = second._replace(loads_in_flight=min(second.loads_in_flight, 2))

    keys = [tuning_key(reader, shape, str(spec.plan.bucket)) for reader in (gate_up, down)]
    two_inputs = shared_slots > 0
    return (
        tuned_gemv(
            gpu, "gemv_gate_up", keys[0], first, hidden, gate_up, normed=normed, matrices=2, two_inputs=two_inputs
        ),
        tuned_gemv(gpu, "gemv_down", keys[1], second, values, down),
    )


# ---- Skinny GEMM


class SkinnyLauncher(Launcher):
    """Each expert is read once for all its tokens, and the intermediate values are rounded to 16 bits."""

    def __init__(
        self, spec: KernelSpec, experts: Experts, table: ExpertTable | None = None, shared: Experts | None = None
    ) -> None:
        super().__init__(spec, experts)
        self._halves, down_config = _skinny_halves(spec)
        self.max_tokens, self._assignment_bytes = _max_tokens(spec, down_config), _out_bytes(down_config)
        self._gate_up, self._down = projections(experts, table)
        self._table = table.argument if table else NO_TABLE

    def _round(self, x: Tensor, routes: Tensors, output: Tensors, norm: Norm | None, scale: float) -> None:
        (gate_up, down), tokens, shape = self._halves, x.shape[0], self.spec.layer.shape
        assignments = tokens * shape.top_k
        intermediate = x.new_empty(assignments * shape.intermediate)
        first = x, tokens, routes, *self._gate_up, intermediate, self._table
        gate_up.kernel.launch(gate_up.row_blocks, gate_up.threads, *first)
        second = intermediate, tokens, routes, self._down, output, scale, self._table
        down.kernel.launch(down.row_blocks, down.threads, *second, shared=assignments * self._assignment_bytes)


@functools.cache
def _skinny_halves(spec: KernelSpec) -> tuple[tuple[Half, Half], SkinnyConfig]:
    """The two launches, and the config of the second."""
    layer, (gate, up), down = spec.layer, formats.in_step(spec.layer.readers[:2]), spec.layer.readers[2]
    first, second = _skinny_gate_up_config(spec, _widest(gate, up)), _skinny_down_config(spec, down)
    in_place = layer.offloaded and not spec.plan.gathers
    common = {"OFFLOADED": in_place, "SHARED_SLOTS": 0, "MAX_ASSIGNMENTS": skinny_assignments(spec.gpu, layer)}
    readers = {"GATE_READER": gate.name, "UP_READER": up.name}
    gate_up_kernel = kernel_of(spec, "skinny_gate_up", ACTIVATION=spec.activation, **readers, **common, **macros(first))
    down_kernel = kernel_of(spec, "skinny_down", READER=down.name, OUTPUT=spec.out_dtype, **common, **macros(second))
    return (
        Half(gate_up_kernel, first.threads, spec.gpu.num_sms),  # its grid is persistent
        Half(down_kernel, second.threads, ceil_div(layer.shape.hidden, second.rows)),
    ), second


def _skinny_gate_up_config(spec: KernelSpec, reader: Reader) -> SkinnyConfig:
    shape = spec.layer.shape
    loads = even_batch(lines_of(shape.hidden, reader), 32 // reader.vec)
    rule = _for_bucket(SkinnyConfig(rows=2 * MMA_ROWS, warps_per_row=1, warps=12, loads_in_flight=loads), spec, reader)

    def suits(config: SkinnyConfig) -> bool:
        return config.warps_per_row == 1 and shape.intermediate % config.rows == 0

    key = tuning_key(reader, shape, str(spec.plan.bucket))
    return tuned_skinny(spec.gpu, "skinny_gate_up", key, rule, shape.hidden, reader, suits, matrices=2)


def _skinny_down_config(spec: KernelSpec, reader: Reader) -> SkinnyConfig:
    """It aims at one block for each SM, and enough experts or splits of them for every warp."""
    gpu, shape, warps = spec.gpu, spec.layer.shape, 12
    lines = lines_of(shape.intermediate, reader)
    row_tiles = min(4 if reader.is_quantized else 8, ceil_div(shape.hidden, MMA_ROWS * gpu.num_sms))
    loads = even_batch(lines, min(32 // reader.vec, MAX_SKINNY_LOADS // row_tiles))
    splits = power_of_two(min(2 * warps / shape.experts, lines / loads), 16)
    rule = _for_bucket(SkinnyConfig(row_tiles * MMA_ROWS, splits, warps, loads), spec, reader)

    def suits(config: SkinnyConfig) -> bool:
        return _max_tokens(spec, config) > 0

    key = tuning_key(reader, shape, str(spec.plan.bucket))
    return tuned_skinny(gpu, "skinny_down", key, rule, shape.intermediate, reader, suits)


def _for_bucket(config: SkinnyConfig, spec: KernelSpec, reader: Reader) -> SkinnyConfig:
    """With one tile of tokens, dequantised weights need not stay in registers, which leaves room to prefetch."""
    if spec.plan.bucket is Bucket.ONE_TILE and reader.is_quantized:
        return config._replace(loads_in_flight=1, token_tiles=1, prefetch_next=True)
    return config


def _out_bytes(down: SkinnyConfig) -> int:
    """The shared memory that `skinny_down` needs for one assignment's partial sums."""
    return torch.float32.itemsize * down.warps_per_row * down.rows


def _max_tokens(spec: KernelSpec, down: SkinnyConfig) -> int:
    most = skinny_assignments(spec.gpu, spec.layer)
    return min(most, most * _OUT_BYTES // _out_bytes(down)) // spec.layer.shape.top_k
