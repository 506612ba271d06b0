"""The launches of a layer of many tokens on the matrix core: group the pairs, two products, and a sum."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.jit.sizes import WARP, ceil_div, power_of_two
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.matrix import Core, Work, choose_core, copied, source_of, token_bucket
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.schedule import MAX_PAIRS, Shape
from warpsmith.ops.tiles import PASS_TOKENS, Tiles

HERE = Path(__file__).parent
PRODUCTS_BYTES = 512 << 20  # each pair's output, before they are summed; more tokens take more rounds
_COUNTERS = 4096  # of `moe_sort`, one for each warp and expert
_SHORT_TILE, _TALL_TILE = 64, 128  # pairs
_SUM = Tiles(rows=1, warps_per_row=1, warps=4, loads_in_flight=1)
_SUM_CONSTANTS = *_SUM.constants().items(), ("WEIGHTED", True)
_NO_PROJECTION = (0,) * 7

Constants = tuple[tuple[str, jit.Constant], ...]


def suits(gpu: jit.Gpu, shape: Shape, tokens: int) -> bool:
    """From where the tile schedule would read the weights twice, in a second launch or a second pass."""
    return gpu.has_tensor_cores and tokens * shape.top_k > min(MAX_PAIRS, PASS_TOKENS * shape.experts)


class Grouping(NamedTuple):
    """As in `grouping.cuh`."""

    pairs: Tensor
    starts: Tensor
    tiles: Tensor
    tile_count: Tensor
    drawn: Tensor


class GroupedLayer:
    """For about so many tokens. It keeps no weight alive."""

    def __init__(
        self,
        gpu: jit.Gpu,
        experts: Experts,
        top_k: int,
        routes: Constants,
        tokens: int,
        dtypes: tuple[torch.dtype, torch.dtype],
    ) -> None:
        count, hidden, inner = experts.down.shape
        self.gpu, self.shape, self.activation = gpu, Shape(count, top_k, hidden, inner), experts.activation
        self._dtype, self._out_dtype = dtypes
        self._constants = (*routes, ("EXPERTS", count), ("TOP_K", top_k), ("HIDDEN", hidden), ("INNER", inner))
        # An expert's result may pass FP16's range where the residual stream does not.
        self._product_dtype = torch.bfloat16 if self._dtype == torch.bfloat16 else torch.float32
        self.max_tokens = max(1, PRODUCTS_BYTES // (self._product_dtype.itemsize * hidden * top_k))

        pairs = token_bucket(tokens) * top_k
        self.rows = _SHORT_TILE if pairs < _SHORT_TILE * count else _TALL_TILE
        self._busy_experts, self._their_pairs = min(count, pairs), ceil_div(pairs, count)
        names = [formats.describe(matrix)[0].title for matrix in experts[:3]]
        self._first = self.core_for_pairs("grouped_gemm_gate_up", names[0], inner, paired=True)
        self._second = self.core_for_pairs("grouped_gemm_down", names[2], hidden)
        self._gate, self._up = (source_of(gpu, matrix, self._first.block_n // 2) for matrix in experts[:2])
        self._down = source_of(gpu, experts.down, self._second.block_n)
        self._biases = [jit.Fields.of(bias_argument(bias)) for bias in experts[4:]]

    def launch(self, x: Tensor, routes: jit.Argument, output: jit.Argument, scale: float) -> None:
        """For up to `max_tokens`."""
        grouping = self.group(x, routes)
        inner = self.gate_up(x, grouping)
        rows, products = source_of(self.gpu, inner, self.rows), self.products(x)
        sources = {"INNER_SOURCE": rows.name, "DOWN_SOURCE": self._down.name}
        kernel = self.kernel(self._second, "grouped_gemm_down", **sources, PRODUCT=products.dtype)
        arguments = rows.argument, self._down.argument, grouping, routes, self._biases[2], products
        self._second.launch(self.gpu, kernel, self.tiles(self._second, grouping, self.shape.hidden), *arguments)
        self.moe_combine(products, routes, output, scale)

    def group(self, x: Tensor, routes: jit.Argument) -> Grouping:
        count, pairs = self.shape.experts, len(x) * self.shape.top_k
        tiles = pairs // self.rows + min(count, pairs)  # an expert's last may be partly filled
        sizes = [pairs, count + 1, 3 * tiles, 1, 1]
        grouping = Grouping(*x.new_empty(sum(sizes), dtype=torch.int32).split_with_sizes(sizes))
        warps = power_of_two(_COUNTERS / count, 32)
        own = ("ELEMENT", self._dtype), ("WARPS", warps), ("TILE_TOKENS", self.rows)
        blocks = min(ceil_div(pairs, warps * WARP), self.gpu.num_sms)
        _kernel(self.gpu, "moe_sort", self._constants + own).launch(blocks, warps * WARP, routes, pairs, grouping)
        return grouping

    def gate_up(self, x: Tensor, grouping: Grouping, activated: bool = True) -> Tensor:
        """A row for each sorted pair: its inner values, or else its gates and then its ups."""
        (name, alpha, limit), core, width = self.activation, self._first, self.shape.inner
        inner = x.new_empty((len(grouping.pairs), width if activated else 2 * width))
        sources = {"GATE_SOURCE": self._gate.name, "UP_SOURCE": self._up.name}
        kernel = self.kernel(core, "grouped_gemm_gate_up", **sources, ACTIVATION=name, ACTIVATED=activated)
        operands = copied(x, grouping.pairs, self.shape.top_k).argument, self._gate.argument, self._up.argument
        epilogue = self._biases[0], self._biases[1], float(alpha), float(limit), inner
        core.launch(self.gpu, kernel, self.tiles(core, grouping, 2 * width), *operands, grouping, *epilogue)
        return inner

    def products(self, x: Tensor) -> Tensor:
        return x.new_empty((len(x), self.shape.top_k, self.shape.hidden), dtype=self._product_dtype)

    def moe_combine(self, products: Tensor, routes: jit.Argument, output: jit.Argument, scale: float) -> None:
        types = ("ELEMENT", self._dtype), ("OUTPUT", self._out_dtype), ("PRODUCT", products.dtype)
        kernel = _kernel(self.gpu, "moe_combine", self._constants + types + _SUM_CONSTANTS)
        grid = products.shape[0], ceil_div(self.shape.hidden, DIMENSION_MULTIPLE * _SUM.threads)
        kernel.launch(grid, _SUM.threads, products, routes, _NO_PROJECTION, output, scale)

    def core_for_pairs(self, kernel: str, reader: str, width: int, paired: bool = False) -> Core:
        """For a product that has a row for each sorted pair."""
        work = Work(self._busy_experts, self._their_pairs, width, paired)
        return choose_core(self.gpu, kernel, f"{reader} {'x'.join(map(str, self.shape))}", work, self.rows)

    def kernel(self, core: Core, name: str, **own: jit.Constant) -> jit.Kernel:
        return _core_kernel(self.gpu, core, name, self._dtype, (*self._constants, *own.items()))

    @staticmethod
    def tiles(core: Core, grouping: Grouping, width: int) -> int:
        """At most."""
        return len(grouping.tiles) // 3 * ceil_div(width, core.block_n)


@functools.cache
def _kernel(gpu: jit.Gpu, name: str, constants: Constants) -> jit.Kernel:
    return gpu.kernel(HERE / f"{name}.cu", **dict(constants))


@functools.cache
def _core_kernel(gpu: jit.Gpu, core: Core, name: str, dtype: torch.dtype, constants: Constants) -> jit.Kernel:
    return core.kernel(gpu, HERE / f"{name}.cu", dtype, **dict(constants))
