"""The launches of one MoE layer."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith import formats, jit
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.moe import schedule
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.schedule import Shape
from warpsmith.ops.norm import Norm, input_arguments
from warpsmith.ops.route import Routing
from warpsmith.ops.tiles import Tiles, ceil_div

HERE = Path(__file__).parent
Constants = tuple[tuple[str, Any], ...]


class Routes(NamedTuple):
    """Where the kernels find the routing: the `Routes` of `layer.cuh`, and the macros that describe it."""

    argument: tuple[torch.Tensor | None, torch.Tensor | None]
    top_k: int
    constants: Constants

    @staticmethod
    def given(ids: torch.Tensor, weights: torch.Tensor) -> "Routes":
        constants = ("ROUTES_ITSELF", 0), ("ID", ids.dtype), ("WEIGHT", weights.dtype)
        return Routes((ids.contiguous(), weights.contiguous()), ids.shape[1], constants)

    @staticmethod
    def from_logits(logits: torch.Tensor, routing: Routing) -> "Routes":
        """For the warp schedule only."""
        constants = ("ROUTES_ITSELF", 1), *routing.constants(logits.dtype, logits.shape[1])
        return Routes((logits, routing.bias_argument()), routing.top_k, constants)


DENSE = Routes((None, None), 1, (("ROUTES_ITSELF", 0), ("ID", torch.int32), ("WEIGHT", torch.float32)))


class Layer:
    """The kernels of one kind of layer on one GPU. Each compiles when it is first needed."""

    def __init__(
        self,
        gpu: jit.Gpu,
        shape: Shape,
        readers: tuple[formats.Reader, formats.Reader, formats.Reader],
        activation: str,
        dtypes: tuple[torch.dtype, torch.dtype],
        normed: bool,
        routes: Constants,
    ) -> None:
        self.gpu, self.shape, self.normed = gpu, shape, normed
        self.dtype, out_dtype = dtypes
        gate, up, down = readers
        self.gate_up_run, self.down_run = gate.run, down.run
        common = dict(
            routes, ELEMENT=self.dtype, **{name.upper(): size for name, size in shape._asdict().items()}
        )
        self.gate_up_constants = dict(common, GATE_READER=gate.name, UP_READER=up.name, ACTIVATION=activation)
        self.down_constants = dict(common, READER=down.name, OUTPUT=out_dtype)

    def _kernel(
        self, name: str, tiles: Tiles, constants: dict[str, Any], **more: Any
    ) -> tuple[jit.Kernel, Tiles]:
        return self.gpu.kernel(HERE / f"{name}.cu", **constants, **more, **tiles.constants()), tiles

    @functools.cached_property
    def warp_gate_up(self) -> tuple[jit.Kernel, Tiles]:
        tiles = schedule.warp_gate_up(self.gpu, self.shape, self.gate_up_run)
        stored = torch.float32 if self.normed else self.dtype
        return self._kernel("warp_gate_up", tiles, self.gate_up_constants, INPUT=stored, NORMED=self.normed)

    @functools.cached_property
    def warp_down(self) -> tuple[jit.Kernel, Tiles]:
        return self._kernel(
            "warp_down", schedule.warp_down(self.gpu, self.shape, self.down_run), self.down_constants
        )

    @functools.cached_property
    def tile_gate_up(self) -> tuple[jit.Kernel, Tiles]:
        tiles = schedule.tile_gate_up(self.gpu, self.shape, self.gate_up_run)
        return self._kernel("tile_gate_up", tiles, self.gate_up_constants, MOST_PAIRS=schedule.MOST_PAIRS)

    @functools.cached_property
    def tile_down(self) -> tuple[jit.Kernel, Tiles]:
        tiles = schedule.tile_down(self.gpu, self.shape, self.down_run)
        return self._kernel("tile_down", tiles, self.down_constants, MOST_PAIRS=schedule.MOST_PAIRS)


_layer = functools.cache(Layer)
warp_tokens = functools.cache(schedule.warp_tokens)


def launch(
    gpu: jit.Gpu,
    x: torch.Tensor,
    experts: Experts,
    routes: Routes,
    y: torch.Tensor,
    dtype: torch.dtype,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
) -> None:
    """y = residual + scale * layer(norm(x)). Only the warp schedule takes a norm."""
    tokens, top_k = x.shape[0], routes.top_k
    count, hidden, inner_width = experts.down.shape
    shape = Shape(count, top_k, hidden, inner_width)
    gate_reader, gate = formats.describe(experts.gate)
    up_reader, up = formats.describe(experts.up)
    down_reader, down = formats.describe(experts.down)
    activation, alpha, limit = experts.activation
    readers = gate_reader, up_reader, down_reader
    layer = _layer(gpu, shape, readers, activation, (dtype, y.dtype), norm is not None, routes.constants)
    first = (
        gate,
        up,
        bias_argument(experts.gate_bias),
        bias_argument(experts.up_bias),
        float(alpha),
        float(limit),
    )
    second = down, bias_argument(experts.down_bias)

    if tokens <= warp_tokens(shape):
        inner = x.new_empty((tokens * top_k, inner_width), dtype=torch.float32)
        kernel, tiles = layer.warp_gate_up
        grid = tokens * top_k, ceil_div(inner_width, tiles.block_rows)
        kernel.launch(grid, tiles.threads, *input_arguments(x, norm), routes.argument, *first, inner)
        kernel, tiles = layer.warp_down
        grid = tokens, ceil_div(hidden, tiles.block_rows)
        kernel.launch(grid, tiles.threads, inner, routes.argument, *second, (y, residual), float(scale))
        return

    (gate_up_kernel, gate_up_tiles), (down_kernel, down_tiles) = layer.tile_gate_up, layer.tile_down
    most = schedule.tile_tokens(shape, down_tiles)
    inner = x.new_empty((min(tokens, most) * top_k, inner_width))
    for start in range(0, tokens, most):
        size = min(most, tokens - start)
        tensors = x, *routes.argument, y, residual
        rows, ids, weights, out, base = (
            tensors if start == 0 else (None if t is None else t[start:] for t in tensors)
        )
        gate_up_kernel.launch(
            gpu.multiprocessors, gate_up_tiles.threads, rows, size, (ids, weights), *first, inner
        )
        down_kernel.launch(
            ceil_div(hidden, down_tiles.rows),
            down_tiles.threads,
            *(inner, size, (ids, weights), *second, (out, base), float(scale)),
            shared=size * top_k * schedule.pair_bytes(down_tiles),
        )
