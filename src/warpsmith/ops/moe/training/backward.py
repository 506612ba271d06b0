"""The launches of the layer's backward pass. It computes the gates and ups again, so the forward pass saves nothing."""

import warnings

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.formats import Weight
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops import checks
from warpsmith.ops.matrix import SLICE, Source, Work, choose_core, copied, source_of
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.grouped import GroupedLayer, Grouping
from warpsmith.ops.moe.plan import Routes
from warpsmith.ops.moe.training.gradients import Gradients, reference_gradients

STRIP_COLUMNS = 32  # as in strip.cuh


@checks.without_autocast
def gradients(
    dy: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, wanted: Gradients[bool]
) -> Gradients[Tensor | None]:
    """Those that are wanted, given the result's."""
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is not None and not gpu.has_tensor_cores:
        warnings.warn(
            "with no matrix units, the backward pass of `moe` runs in PyTorch, expert by expert", stacklevel=1
        )
    if gpu is None or not gpu.has_tensor_cores or not len(x):
        return reference_gradients(dy, x, experts, ids, weights, wanted)

    x, dy = checks.packed(x), checks.packed(dy)
    routes = Routes.given(ids, weights.float() if weights.dtype == torch.float64 else weights)
    layer = Backward(gpu, experts, routes.top_k, routes.constants, len(x), (x.dtype, x.dtype))
    grouping = layer.group(x, routes.argument)
    of_gate_up = layer.gate_up(x, grouping, activated=False)
    weighted, of_weights = layer.through_down(dy, experts.down, routes, grouping, of_gate_up)

    def gathered(rows: Tensor) -> Source:
        return copied(rows, grouping.pairs, routes.top_k)

    def sum_over_pairs(left: Source, right: Source, height: int, width: int) -> Tensor:
        return layer.sum_over_pairs(left, right, grouping, x.new_empty((experts.down.shape[0], height, width)))

    (_, hidden, inner), of_down_bias = experts.down.shape, None
    of_down = sum_over_pairs(gathered(dy), copied(weighted), hidden, inner) if wanted.down else None
    del weighted
    of_x = layer.through_gate_up(of_gate_up, experts, routes, grouping, torch.empty_like(x)) if wanted.x else None
    of_matrix = sum_over_pairs(copied(of_gate_up), gathered(x), 2 * inner, hidden) if wanted.gate_up else None
    of_bias = None
    if wanted.gate_up_bias:  # a bias is a weight on an input of ones
        ones = x.new_ones((len(x), checks.DIMENSION_MULTIPLE))
        of_bias = sum_over_pairs(copied(of_gate_up), gathered(ones), 2 * inner, ones.shape[1])[..., 0].contiguous()
    if experts.down_bias is not None:
        of_down_bias = _through_down_bias(dy, experts.down_bias, ids, weights, of_weights)
    return Gradients(of_x, of_weights.to(weights.dtype), of_matrix, of_down, of_bias, of_down_bias)


def _through_down_bias(dy: Tensor, bias: Tensor, ids: Tensor, weights: Tensor, of_weights: Tensor) -> Tensor:
    """Its gradient, after adding its part to that of the routing weights. Both are small dense products."""
    routed, dy = (ids >= 0) & (ids < len(bias)), dy.float()
    ids = ids.where(routed, 0).long()
    of_weights += (dy @ bias.float().T).gather(1, ids).where(routed, 0)
    spread = dy.new_zeros((len(dy), len(bias))).scatter_add_(1, ids, weights.float().where(routed, 0))
    return (spread.T @ dy).to(bias.dtype)


class Backward(GroupedLayer):
    def through_down(
        self, dy: Tensor, down: Weight, routes: Routes, grouping: Grouping, gate_up: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turns the gates and ups into their gradients. Gives the weighted inner values, and the weights' gradient."""
        inner, (name, alpha, limit) = self.shape.inner, self.activation
        source = source_of(self.gpu, down, SLICE)
        weighted = dy.new_empty((len(gate_up), inner))
        shares = dy.new_zeros((len(dy), routes.top_k, ceil_div(inner, STRIP_COLUMNS)), dtype=torch.float32)
        core = self.core_for_pairs("intermediate_gradient", source.name, inner)
        kernel = self.kernel(core, "training/intermediate_gradient", DOWN_SOURCE=source.name, ACTIVATION=name)
        arguments = grouping, routes.argument, float(alpha), float(limit), gate_up, weighted, shares
        rows = copied(dy, grouping.pairs, routes.top_k)
        core.launch(self.gpu, kernel, self.tiles(core, grouping, inner), rows.argument, source.argument, *arguments)
        return weighted, shares.sum(2)

    def through_gate_up(
        self, of_gate_up: Tensor, experts: Experts, routes: Routes, grouping: Grouping, of_x: Tensor
    ) -> Tensor:
        matrices = [experts.gate, experts.up]
        if len({source_of(self.gpu, matrix, SLICE).name for matrix in matrices}) > 1:  # one loop reads both
            matrices = [formats.plain(matrix, of_x.dtype).clone() for matrix in matrices]
        gate, up = (source_of(self.gpu, matrix, SLICE) for matrix in matrices)
        core = self.core_for_pairs("input_gradient", gate.name, self.shape.hidden)
        of_gates, of_ups = (source_of(self.gpu, half, self.rows) for half in of_gate_up.chunk(2, 1))
        products = self.products(of_x)
        names = {"GRADIENT_SOURCE": of_gates.name, "WEIGHT_SOURCE": gate.name}
        kernel = self.kernel(core, "training/input_gradient", **names, PRODUCT=products.dtype)
        operands = (source.argument for source in (of_gates, of_ups, gate, up))
        core.launch(self.gpu, kernel, self.tiles(core, grouping, self.shape.hidden), *operands, grouping, products)
        self.moe_combine(products, routes.argument, (of_x, None), 1.0)
        return of_x

    def sum_over_pairs(self, left: Source, right: Source, grouping: Grouping, gradient: Tensor) -> Tensor:
        work = Work(*gradient.shape)
        core = choose_core(self.gpu, "weight_gradient", f"{left.name} {right.name}", work)
        sizes = {"HEIGHT": work.rows, "WIDTH": work.columns}
        kernel = self.kernel(core, "training/weight_gradient", LEFT_SOURCE=left.name, RIGHT_SOURCE=right.name, **sizes)
        core.launch(self.gpu, kernel, core.tiles(work), left.argument, right.argument, grouping, gradient)
        return gradient
