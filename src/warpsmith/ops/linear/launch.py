"""The launches of each kind of plan for a linear layer."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Matrix, Reader, Weight
from warpsmith.jit.sizes import ceil_div, power_of_two
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.ops.gemm import simt_gemm
from warpsmith.ops.gemm.config import (
    MAX_SMEM_FLOATS,
    MMA_ROWS,
    MMA_TOKENS,
    PASS_TOKENS,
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
from warpsmith.ops.gemm.gemm import GemmConfig, GemmShape, gemm_kernel, loader_of, tuned_gemm
from warpsmith.ops.gemm.imma import imma_heuristic, tuned_imma
from warpsmith.ops.linear.folded_router import BLOCK_EXPERTS
from warpsmith.ops.linear.select import Kind, LinearTraits, Plan
from warpsmith.ops.norm import Norm, input_arguments

MAX_PARTS = 3
NO_ROUTER: jit.Argument = None, None, None

_HERE = Path(__file__).parent
_GEMM_SOURCE = _HERE / "gemm_linear.cu"
_PREFETCH_SHARE = 0.15  # of L2, filled with weights while the previous kernel runs. More would slow that one down.
_PLAIN_ROWS = 8  # of a block of `imma_linear` that multiplies plain floats
_NO_MATRICES = ((None, None, 0, 0),) * MAX_PARTS


class Operands(NamedTuple):
    """The tensors of y = residual + scale * (norm(x) @ parts.T + bias)."""

    x: Tensor
    parts: tuple[Weight, ...]
    matrices: tuple[Matrix, ...]  # the parts, as kernels take them
    bias: Tensor | None
    y: Tensor
    norm: Norm | None  # only if the plan fuses it
    residual: Tensor | None
    scale: float
    router: jit.Argument  # a `FoldedRouter` of folded_router.cuh


class _Part(NamedTuple):
    """The `Part` of stack.cuh."""

    reader: Reader
    n: int
    blocks: int


class _StackKernel(NamedTuple):
    """A kernel that takes all the parts in one launch."""

    kernel: jit.Kernel
    blocks: int
    threads: int
    shared_bytes: int = 0


def _gemv(gpu: jit.Gpu, layer: LinearTraits, plan: Plan, operands: Operands) -> None:
    x, _, matrices, bias, y, norm, residual, scale, router = operands
    kernel, blocks, threads, _ = _gemv_kernel(gpu, layer, plan.fuses_norm)
    stack, epilogue = (matrices + _NO_MATRICES)[:MAX_PARTS], (bias_argument(bias), (y, residual), scale)
    kernel.launch((blocks, x.shape[0]), threads, *input_arguments(x, norm), stack, *epilogue, router)


@functools.cache
def _gemv_kernel(gpu: jit.Gpu, layer: LinearTraits, normed: bool) -> _StackKernel:
    n, k, reader = sum(layer.ns), layer.k, _widest_reader(layer)
    key, rule = (
        tuning_key(reader, (n, k), "normed" if normed else "plain"),
        gemv_heuristic(gpu, n, k, reader, normed=normed),
    )
    config = tuned_gemv(gpu, "gemv_linear", key, rule, k, reader, normed=normed)
    constants = macros(config) | _input_macros(layer, normed)
    return _stack_kernel(gpu, "gemv_linear", layer, _in_step(layer, config.block_rows), config.threads, **constants)


def _input_macros(layer: LinearTraits, normed: bool) -> dict[str, jit.Constant]:
    """The macros of gemv.cuh."""
    router = {"EXPERTS": layer.router_experts, "BLOCK_EXPERTS": BLOCK_EXPERTS}
    return {"INPUT": "float" if normed else layer.dtype, "NORMED": normed, **router}


def _imma(gpu: jit.Gpu, layer: LinearTraits, plan: Plan, operands: Operands) -> None:
    x, _, matrices, bias, y, norm, residual, scale, router = operands
    kernel, blocks, threads, shared = _imma_kernel(gpu, layer, plan.bucket)
    stack, epilogue = (matrices + _NO_MATRICES)[:MAX_PARTS], (bias_argument(bias), (y, residual), scale)
    kernel.launch(blocks, threads, *input_arguments(x, norm), x.shape[0], stack, *epilogue, router, shared=shared)


@functools.cache
def _imma_kernel(gpu: jit.Gpu, layer: LinearTraits, tokens: int) -> _StackKernel:
    n, k = sum(layer.ns) - layer.float_rows, layer.k
    reader = max((reader for reader in layer.readers if reader.integer_codes), key=lambda reader: reader.bits)
    key = tuning_key(reader, (n, k), f"{'normed' if layer.normed else 'plain'} of {tokens}")
    config = tuned_imma(gpu, "imma_linear", key, imma_heuristic(gpu, n, k, reader), tokens, k, layer.float_input_bytes)
    parts = [
        _Part(reader, n, ceil_div(n, config.block_rows) if reader.integer_codes else tokens * ceil_div(n, _PLAIN_ROWS))
        for reader, n in zip(layer.readers, layer.ns, strict=True)
    ]
    constants = _input_macros(layer, layer.normed) | config.macros(tokens, k)
    constants |= {"TOKENS": tokens, "PLAIN_ROWS": _PLAIN_ROWS}
    kernel = _stack_kernel(gpu, "imma_linear", layer, parts, config.threads, **constants)
    return kernel._replace(shared_bytes=config.shared_bytes(tokens, k))


def _skinny_gemm(gpu: jit.Gpu, layer: LinearTraits, plan: Plan, operands: Operands) -> None:
    x, _, matrices, bias, y, _, residual, scale, _ = operands
    kernel, blocks, threads, _ = _skinny_kernel(gpu, layer, plan.bucket)
    stack = (matrices + _NO_MATRICES)[:MAX_PARTS]
    grid = blocks, ceil_div(x.shape[0], plan.bucket)
    kernel.launch(grid, threads, x, x.shape[0], stack, bias_argument(bias), (y, residual), scale)


@functools.cache
def _skinny_kernel(gpu: jit.Gpu, layer: LinearTraits, tokens: int) -> _StackKernel:
    n, k, reader = sum(layer.ns), layer.k, _widest_reader(layer)
    lines, max_loads = lines_of(k, reader), 32 // reader.vec
    splits = power_of_two(lines / max_loads, 8)
    max_tiles = 8 if tokens == PASS_TOKENS and max_loads == 1 else 4  # the more rows, the fewer reads of x
    rule = SkinnyConfig(
        rows=MMA_ROWS * power_of_two(n * 1.1 * splits / 8 / MMA_ROWS / gpu.num_sms, max_tiles),
        warps_per_row=splits,
        warps=8,
        loads_in_flight=even_batch(ceil_div(lines, splits), max_loads),
        token_tiles=tokens // MMA_TOKENS,
    )

    def suits(config: SkinnyConfig) -> bool:
        """The kernel makes one pass, and keeps its partial sums in static shared memory."""
        partial_sums = config.warps_per_row * tokens * (config.block_rows | MMA_ROWS)
        one_pass = config.token_tiles == rule.token_tiles
        return config.warps % config.warps_per_row == 0 and one_pass and partial_sums <= MAX_SMEM_FLOATS

    key = tuning_key(reader, (n, k), "plain" if tokens == PASS_TOKENS else f"plain of {tokens}")
    config = tuned_skinny(gpu, "skinny_linear", key, rule, k, reader, suits)
    parts = _in_step(layer, config.block_rows)
    return _stack_kernel(gpu, "skinny_linear", layer, parts, config.threads, **macros(config))


def _widest_reader(layer: LinearTraits) -> Reader:
    return max(formats.in_step(layer.readers), key=lambda reader: reader.bits)


def _in_step(layer: LinearTraits, block_rows: int) -> list[_Part]:
    """The parts, for a kernel that treats them all alike."""
    readers = formats.in_step(layer.readers)
    return [_Part(reader, n, ceil_div(n, block_rows)) for reader, n in zip(readers, layer.ns, strict=True)]


def _stack_kernel(
    gpu: jit.Gpu, name: str, layer: LinearTraits, parts: list[_Part], threads: int, **constants: jit.Constant
) -> _StackKernel:
    """Compiles a kernel with the macros of stack.cuh."""
    blocks = sum(part.blocks for part in parts) + ceil_div(layer.router_experts, BLOCK_EXPERTS)
    prefetch_rows = int(_PREFETCH_SHARE * gpu.l2_bytes * 8 / (layer.k * _widest_reader(layer).bits))
    kernel = gpu.kernel(
        _HERE / f"{name}.cu",
        PARTS=", ".join(f"Part<{reader.name}, {n}, {count}>" for reader, n, count in parts),
        K=layer.k,
        ELEMENT=layer.dtype,
        OUTPUT=layer.out_dtype,
        STATIC_WEIGHTS=layer.in_engine,
        PREFETCH_BLOCKS=min(blocks, gpu.num_sms),
        PREFETCH_ROWS=min(sum(layer.ns), prefetch_rows),
        **constants,
    )
    return _StackKernel(kernel, blocks, threads)


def _gemm(gpu: jit.Gpu, layer: LinearTraits, plan: Plan, operands: Operands) -> None:
    """Each part is one launch."""
    x, parts, _, bias, y, _, residual, scale, _ = operands
    tokens, aligned = x.shape[0], all(n % DIMENSION_MULTIPLE == 0 for n in layer.ns)
    configs, ends = _gemm_configs(gpu, layer, plan.bucket), itertools.accumulate(layer.ns)
    for part, n, end, config in zip(parts, layer.ns, ends, configs, strict=True):
        a, b = loader_of(gpu, x, config.block_m), loader_of(gpu, part, config.block_n)
        kernel = gemm_kernel(
            gpu,
            _GEMM_SOURCE,
            config,
            layer.dtype,
            b.dequantizes,
            X_LOADER=a.name,
            WEIGHT_LOADER=b.name,
            OUTPUT=layer.out_dtype,
            N=n,
            K=layer.k,
            ALIGNED=aligned,
            BIASED=bias is not None,
            RESIDUAL=residual is not None,
        )
        first = end - n
        part_bias, *output = (
            whole if whole is None or not first else whole[..., first:] for whole in (bias, y, residual)
        )
        epilogue = y.shape[1], bias_argument(part_bias), tuple(output), scale
        kernel.launch(config.tiles(GemmShape(1, tokens, n)), a.argument, b.argument, tokens, *epilogue)


@functools.cache
def _gemm_configs(gpu: jit.Gpu, layer: LinearTraits, tokens: int) -> tuple[GemmConfig, ...]:
    return tuple(
        tuned_gemm(gpu, _GEMM_SOURCE.stem, f"{reader.title} {layer.k}", GemmShape(1, tokens, n), reader.is_quantized)
        for reader, n in zip(layer.readers, layer.ns, strict=True)
    )


def _simt_gemm(gpu: jit.Gpu, layer: LinearTraits, plan: Plan, operands: Operands) -> None:
    """Each part is one launch. Those that take DP4A share the quantised activations."""
    x, _, matrices, bias, y, _, residual, scale, _ = operands
    tokens, first_column = x.shape[0], 0
    quantized = simt_gemm.quantize_activations(gpu, x) if any(plan.dp4a) else None
    epilogue = y.shape[1], bias_argument(bias), (y, residual), scale
    for (kernel, math), matrix, n in zip(_simt_kernels(gpu, layer, plan.dp4a), matrices, layer.ns, strict=True):
        blocks = ceil_div(tokens, math.tile_tokens) * ceil_div(n, simt_gemm.BLOCK_ROWS)
        activations = quantized if math.dp4a else (x, None)
        kernel.launch(blocks, simt_gemm.THREADS, activations, tokens, matrix, n, first_column, *epilogue)
        first_column += n


@functools.cache
def _simt_kernels(gpu: jit.Gpu, layer: LinearTraits, dp4a: tuple[bool, ...]) -> list[tuple[jit.Kernel, simt_gemm.Math]]:
    def kernel(math: simt_gemm.Math) -> jit.Kernel:
        types = {"ELEMENT": layer.dtype, "OUTPUT": layer.out_dtype}
        names = {"MATH": math.name, "READER": math.readers[0].name}
        return gpu.kernel(_HERE / "simt_linear.cu", K=layer.k, TILE_TOKENS=math.tile_tokens, **types, **names)

    maths = (simt_gemm.Math.of([reader], layer.dtype, int8) for reader, int8 in zip(layer.readers, dp4a, strict=True))
    return [(kernel(math), math) for math in maths]


LAUNCHES: dict[Kind, Callable[[jit.Gpu, LinearTraits, Plan, Operands], None]] = {
    Kind.GEMV: _gemv,
    Kind.IMMA: _imma,
    Kind.SKINNY_GEMM: _skinny_gemm,
    Kind.GEMM: _gemm,
    Kind.SIMT_GEMM: _simt_gemm,
}
