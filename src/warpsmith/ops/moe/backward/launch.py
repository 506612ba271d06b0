"""The launches of the layer's backward pass. It computes the gates and ups again, so the forward pass saves nothing."""

import warnings

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.formats import Weight
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops import checks
from warpsmith.ops.gemm.gemm import BLOCK_K, GemmShape, Loader, cp_async_loader, loader_of, token_bucket, tuned_gemm
from warpsmith.ops.moe import trial
from warpsmith.ops.moe.backward.reference import Gradients, reference_gradients
from warpsmith.ops.moe.launcher import KernelSpec
from warpsmith.ops.moe.layer import Experts, Routes
from warpsmith.ops.moe.prefill import (
    GroupedGemmLauncher,
    SortedAssignments,
    grouped_kernel,
    max_tiles,
    moe_combine,
    moe_sort,
)
from warpsmith.ops.moe.select import Kind, Plan

_FRAGMENT_COLUMNS = 32  # as in accumulator.cuh


@checks.without_autocast
def gradients(
    dy: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, wanted: Gradients[bool]
) -> Gradients[Tensor | None]:
    """The gradients that are wanted, given that of the result. Any number of tokens takes the grouped GEMM."""
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked_backward(gpu, gradients, x.dtype, experts, ids, weights, wanted)
    if gpu is not None and not gpu.has_tensor_cores:
        warnings.warn(
            "with no tensor cores, the backward pass of `moe` runs in PyTorch, expert by expert", stacklevel=1
        )
    if gpu is None or not gpu.has_tensor_cores or not len(x):
        return reference_gradients(dy, x, experts, ids, weights, wanted)

    x, dy, top_k = checks.packed(x), checks.packed(dy), ids.shape[1]
    routes = Routes.given(ids, weights.float() if weights.dtype == torch.float64 else weights)
    plan = Plan(Kind.GROUPED_GEMM, token_bucket(len(x)))
    spec = KernelSpec(gpu, experts.traits(top_k, x.dtype), plan, routes.constants, experts.activation.name, x.dtype)
    layer = Backward(spec, experts)
    order = moe_sort(spec, x, routes.argument, layer.block_m)
    d_gate_up = layer.gate_up(x, order, activated=False)
    weighted, d_weights = layer.through_down(dy, experts.down, routes, order, d_gate_up)

    def gathered(rows: Tensor) -> Loader:
        return cp_async_loader(rows, order.assignments, top_k)

    def weight_gradient(left: Loader, right: Loader, m: int, n: int) -> Tensor:
        return layer.weight_gradient(left, right, order, x.new_empty((experts.down.shape[0], m, n)))

    _, hidden, intermediate = experts.down.shape
    d_down = weight_gradient(gathered(dy), cp_async_loader(weighted), hidden, intermediate) if wanted.down else None
    del weighted
    d_x = layer.through_gate_up(d_gate_up, experts, routes, order, torch.empty_like(x)) if wanted.x else None
    d_matrix = d_bias = d_down_bias = None
    if wanted.gate_up:
        d_matrix = weight_gradient(cp_async_loader(d_gate_up), gathered(x), 2 * intermediate, hidden)
    if wanted.gate_up_bias:  # a bias is a weight on an input of ones
        ones = x.new_ones((len(x), checks.DIMENSION_MULTIPLE))
        d_bias = weight_gradient(cp_async_loader(d_gate_up), gathered(ones), 2 * intermediate, ones.shape[1])
        d_bias = d_bias[..., 0].contiguous()
    if experts.down_bias is not None:
        d_down_bias = _through_down_bias(dy, experts.down_bias, ids, weights, d_weights)
    return Gradients(d_x, d_weights.to(weights.dtype), d_matrix, d_down, d_bias, d_down_bias)


def _through_down_bias(dy: Tensor, bias: Tensor, ids: Tensor, weights: Tensor, d_weights: Tensor) -> Tensor:
    """The gradient of down's bias. It also adds the bias's part to `d_weights`. Both are small GEMMs."""
    routed, dy = (ids >= 0) & (ids < len(bias)), dy.float()
    ids = ids.where(routed, 0).long()
    d_weights += (dy @ bias.float().T).gather(1, ids).where(routed, 0)
    spread = dy.new_zeros((len(dy), len(bias))).scatter_add_(1, ids, weights.float().where(routed, 0))
    return (spread.T @ dy).to(bias.dtype)


class Backward(GroupedGemmLauncher):
    def through_down(
        self, dy: Tensor, down: Weight, routes: Routes, order: SortedAssignments, gate_up: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turns `gate_up` into its gradient. Returns the weighted intermediate values, and the weights' gradient."""
        spec, (_, top_k, _, n) = self.spec, self.spec.layer.shape
        a, b = cp_async_loader(dy, order.assignments, top_k), loader_of(spec.gpu, down, BLOCK_K)
        weighted = dy.new_empty((len(gate_up), n))
        partials = dy.new_zeros((len(dy), top_k, ceil_div(n, _FRAGMENT_COLUMNS)), dtype=torch.float32)
        config = self.config("intermediate_gradient", b.title, b.dequantizes, n)
        types = {"DOWN_LOADER": b.name, "ACTIVATION": spec.activation}
        kernel = grouped_kernel(spec, "backward/intermediate_gradient", config, b.dequantizes, **types)
        epilogue = routes.argument, *self.activation_constants, gate_up, weighted, partials
        kernel.launch(max_tiles(kernel, order, n), a.argument, b.argument, order, *epilogue)
        return weighted, partials.sum(2)

    def through_gate_up(
        self, d_gate_up: Tensor, experts: Experts, routes: Routes, order: SortedAssignments, d_x: Tensor
    ) -> Tensor:
        """Fills `d_x`, the gradient of x."""
        spec, hidden, matrices = self.spec, self.spec.layer.shape.hidden, [experts.gate, experts.up]
        if len({loader_of(spec.gpu, matrix, BLOCK_K).name for matrix in matrices}) > 1:  # one loop reads both
            matrices = [formats.plain(matrix, d_x.dtype).clone() for matrix in matrices]
        gate, up = (loader_of(spec.gpu, matrix, BLOCK_K) for matrix in matrices)
        d_gate, d_up = (loader_of(spec.gpu, half, self.block_m) for half in d_gate_up.chunk(2, 1))
        expert_out = self.new_expert_out(d_x)
        config = self.config("input_gradient", gate.title, gate.dequantizes, hidden)
        types = {"GRADIENT_LOADER": d_gate.name, "WEIGHT_LOADER": gate.name, "EXPERT_OUTPUT": expert_out.dtype}
        kernel = grouped_kernel(spec, "backward/input_gradient", config, gate.dequantizes, **types)
        operands = (loader.argument for loader in (d_gate, d_up, gate, up))
        kernel.launch(max_tiles(kernel, order, hidden), *operands, order, expert_out)
        moe_combine(spec, expert_out, routes.argument, (d_x, None), 1.0)
        return d_x

    def weight_gradient(self, left: Loader, right: Loader, order: SortedAssignments, gradient: Tensor) -> Tensor:
        """Fills gradient[expert] with left^T right, summed over that expert's assignments."""
        experts, m, n = gradient.shape
        shape = GemmShape(experts, m, n)
        config = tuned_gemm(self.spec.gpu, "weight_gradient", f"{left.name} {right.name}", shape)
        types = {"LEFT_LOADER": left.name, "RIGHT_LOADER": right.name}
        kernel = grouped_kernel(self.spec, "backward/weight_gradient", config, False, M=m, N=n, **types)
        kernel.launch(config.tiles(shape), left.argument, right.argument, order, gradient)
        return gradient
