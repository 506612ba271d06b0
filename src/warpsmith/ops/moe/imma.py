"""The MoE layer for a few tokens, on the integer tensor cores."""

import functools

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.gemm.config import tuning_key
from warpsmith.ops.gemm.imma import imma_heuristic, tuned_imma
from warpsmith.ops.moe.decode import GemvLauncher, Half, fused_shared
from warpsmith.ops.moe.launcher import KernelSpec, kernel_of


class ImmaLauncher(GemvLauncher):
    """Its two kernels have the grids and the arguments of the GEMV's."""

    @staticmethod
    def _compile(spec: KernelSpec) -> tuple[Half, Half]:
        return _halves(spec)


@functools.cache
def _halves(spec: KernelSpec) -> tuple[Half, Half]:
    layer, tokens, normed = spec.layer, int(spec.plan.bucket), spec.plan.fuses_norm
    (gate, _, down), (_, top_k, hidden, intermediate) = layer.readers, layer.shape
    shared_slots, (shared_gate, _, shared_down) = fused_shared(spec)
    slots = top_k + shared_slots

    def half(name: str, reader: Reader, n: int, k: int, jobs: int, **constants: jit.Constant) -> Half:
        key = tuning_key(reader, layer.shape._replace(top_k=slots), f"of {tokens}")
        config = tuned_imma(spec.gpu, name, key, imma_heuristic(spec.gpu, n, k, reader, jobs), 1, k)
        constants |= {"READER": reader.name, "SHARED_SLOTS": shared_slots, "OFFLOADED": layer.offloaded}
        kernel = kernel_of(spec, name, **config.macros(1, k), **constants)
        return Half(kernel, config.threads, ceil_div(n, config.block_rows), config.shared_bytes(1, k))

    first: dict[str, jit.Constant] = {"INPUT": torch.float32 if normed else layer.dtype, "NORMED": normed}
    first |= {"ACTIVATION": spec.activation, "SHARED_READER": shared_gate.name}
    second: dict[str, jit.Constant] = {"OUTPUT": spec.out_dtype, "SHARED_READER": shared_down.name}
    return (
        half("imma_gate_up", gate, 2 * intermediate, hidden, tokens * slots, **first),
        half("imma_down", down, hidden, slots * intermediate, tokens, **second),
    )
