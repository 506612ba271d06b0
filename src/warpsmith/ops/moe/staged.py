"""The launches of a layer of many tokens on a GPU with no matrix units: sort, two staged products, and a sum."""

from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.moe.schedule import Shape
from warpsmith.ops.staged import TILES, Arithmetic
from warpsmith.ops.tiles import Tiles

PRODUCTS_BYTES = 128 << 20  # each pair's output in FP32, before they are summed; more tokens take more rounds
MAX_PAIRS = 1 << 16  # a round, which keeps its tiles within the second dimension of a grid
SORT = Tiles(rows=1, warps_per_row=1, warps=32, loads_in_flight=1)
SUM = Tiles(rows=8 * 32, warps_per_row=1, warps=4, loads_in_flight=1)


class StagedLayer:
    def __init__(
        self,
        gpu: jit.Gpu,
        shape: Shape,
        readers: tuple[Reader, Reader, Reader],
        activation: str,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        routes: tuple[tuple[str, jit.Constant], ...],
        prefill: bool,
        buffers: int,
    ) -> None:
        first, second = (Arithmetic.choose(half, dtype, prefill) for half in (readers[:2], readers[2:]))
        self._gpu, self._shape, self._first, self._second = gpu, shape, first, second
        self._tile_tokens = min(first.tile_tokens, second.tile_tokens)
        self.max_tokens = max(1, min(MAX_PAIRS, PRODUCTS_BYTES // (4 * shape.hidden)) // shape.top_k)

        def kernel(name: str, tiles: Tiles, **own: jit.Constant) -> jit.Kernel:
            sizes = {name.upper(): size for name, size in shape._asdict().items()}
            constants = dict(routes, ELEMENT=dtype, **sizes, **tiles.constants(), **own)
            return gpu.kernel(Path(__file__).with_name(name), **constants)

        product = {"TILE_TOKENS": self._tile_tokens, "BUFFERS": buffers}
        self._sort = kernel("sort_pairs.cu", SORT, TILE_TOKENS=self._tile_tokens)
        self._gate_up = kernel(
            "simt_gate_up.cu",
            TILES,
            ARITHMETIC=first.name,
            DOWN_ARITHMETIC=second.name,
            GATE_READER=first.readers[0].name,
            UP_READER=first.readers[1].name,
            ACTIVATION=activation,
            **product,
        )
        self._down = kernel("simt_down.cu", TILES, ARITHMETIC=second.name, READER=second.readers[0].name, **product)
        self._sum = kernel("moe_combine.cu", SUM, OUTPUT=out_dtype, PRODUCT=torch.float32, WEIGHTED=False)

    def launch(
        self,
        x: Tensor,
        routes: jit.Argument,
        gate_up: tuple[jit.Argument, ...],
        down: jit.Argument,
        output: jit.Argument,
        scale: float,
    ) -> None:
        """For up to `max_tokens`."""
        tokens, (experts, top_k, hidden, width) = len(x), self._shape
        pairs = tokens * top_k
        tiles = pairs // self._tile_tokens + min(experts, pairs)  # an expert's last may be partly filled
        order = x.new_empty(pairs, dtype=torch.int32), x.new_empty((tiles, 3), dtype=torch.int32)
        inner, products = self._second.empty(x, pairs * width), x.new_empty((pairs, hidden), dtype=torch.float32)

        self._sort.launch(1, SORT.threads, routes, pairs, order, tiles)
        activations = self._first.activations(self._gpu, x)
        grid = ceil_div(width, TILES.rows // 2), tiles
        self._gate_up.launch(grid, TILES.threads, activations, order, *gate_up, inner)
        self._down.launch((ceil_div(hidden, TILES.rows), tiles), TILES.threads, inner, order, down, products)
        self._sum.launch((tokens, ceil_div(hidden, SUM.block_rows)), SUM.threads, products, routes, down, output, scale)
