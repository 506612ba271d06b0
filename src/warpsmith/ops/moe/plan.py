"""The launches of one MoE layer."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.ops import staged
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.moe import schedule
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.schedule import Shape
from warpsmith.ops.moe.staged import StagedLayer
from warpsmith.ops.norm import Norm, input_arguments
from warpsmith.ops.route import Routing
from warpsmith.ops.tiles import Tiles, ceil_div

HERE = Path(__file__).parent
Constants = tuple[tuple[str, Any], ...]
RoutesArgument = tuple[Tensor | None, ...]
Output = tuple[Tensor | None, ...]  # the result and the residual


class Routes(NamedTuple):
    """Where the kernels find the routing: the `Routes` of `layer.cuh`, and the macros that describe it."""

    argument: RoutesArgument
    top_k: int
    constants: Constants

    @staticmethod
    def given(ids: Tensor, weights: Tensor) -> "Routes":
        constants = ("ROUTES_ITSELF", 0), ("ID", ids.dtype), ("WEIGHT", weights.dtype)
        return Routes((ids.contiguous(), weights.contiguous()), ids.shape[1], constants)

    @staticmethod
    def from_logits(logits: Tensor, routing: Routing) -> "Routes":
        """For the warp schedule only."""
        constants = ("ROUTES_ITSELF", 1), *routing.constants(logits.dtype, logits.shape[1])
        return Routes((logits, routing.bias_argument()), routing.top_k, constants)


DENSE = Routes((None, None), 1, (("ROUTES_ITSELF", 0), ("ID", torch.int32), ("WEIGHT", torch.float32)))


@dataclass(frozen=True)
class Kernels:
    """The kernels of one kind of layer on one GPU. Each pair compiles when it is first needed."""

    gpu: jit.Gpu
    shape: Shape
    readers: tuple[formats.Reader, ...]  # gate, up, down
    activation: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    normed: bool
    routes: Constants

    @functools.cached_property
    def warp(self) -> tuple[tuple[jit.Kernel, Tiles], tuple[jit.Kernel, Tiles]]:
        gate_up = schedule.warp_gate_up(self.gpu, self.shape, self._gate_up_reader, self.normed)
        down = schedule.warp_down(self.gpu, self.shape, self.readers[2])
        stored = torch.float32 if self.normed else self.dtype
        return self._gate_up("warp_gate_up.cu", gate_up, INPUT=stored, NORMED=self.normed), self._down(
            "warp_down.cu", down
        )

    @functools.cached_property
    def tile(self) -> tuple[tuple[jit.Kernel, Tiles], tuple[jit.Kernel, Tiles]]:
        gate_up = schedule.tile_gate_up(self.gpu, self.shape, self._gate_up_reader)
        down = schedule.tile_down(self.gpu, self.shape, self.readers[2])
        most = schedule.MOST_PAIRS
        return self._gate_up("tile_gate_up.cu", gate_up, MOST_PAIRS=most), self._down(
            "tile_down.cu", down, MOST_PAIRS=most
        )

    @property
    def _gate_up_reader(self) -> formats.Reader:
        return max(self.readers[:2], key=lambda reader: reader.bits)

    def _gate_up(self, source: str, tiles: Tiles, **more: jit.Constant) -> tuple[jit.Kernel, Tiles]:
        gate, up, _ = self.readers
        return self._kernel(source, tiles, GATE_READER=gate.name, UP_READER=up.name, ACTIVATION=self.activation, **more)

    def _down(self, source: str, tiles: Tiles, **more: jit.Constant) -> tuple[jit.Kernel, Tiles]:
        return self._kernel(source, tiles, READER=self.readers[2].name, OUTPUT=self.out_dtype, **more)

    def _kernel(self, source: str, tiles: Tiles, **own: jit.Constant) -> tuple[jit.Kernel, Tiles]:
        sizes = {name.upper(): size for name, size in self.shape._asdict().items()}
        constants = dict(self.routes, ELEMENT=self.dtype, **sizes, **tiles.constants(), **own)
        return self.gpu.kernel(HERE / source, **constants), tiles


_kernels = functools.cache(Kernels)
_staged_layer = functools.cache(StagedLayer)


@functools.cache
def warp_tokens(gpu: jit.Gpu, shape: Shape) -> int:
    """The most tokens for the warp schedule. With no matrix units it pays to read each expert a few times over."""
    tokens = schedule.warp_tokens(shape)
    return tokens if gpu.matrix_units else max(tokens, staged.WARP_REPEATS * shape.experts // shape.top_k)


class Layer:
    """A layer's launches, with all worked out that does not depend on the tokens. It keeps no weight alive."""

    def __init__(
        self,
        gpu: jit.Gpu,
        experts: Experts,
        routes: Routes,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        normed: bool = False,
    ) -> None:
        count, hidden, inner = experts.down.shape
        self._shape = Shape(count, routes.top_k, hidden, inner)
        self._warp_tokens = warp_tokens(gpu, self._shape)
        (gate, up, down), matrices = zip(*map(formats.describe, experts[:3]), strict=True)
        name, alpha, limit = experts.activation
        readers = *formats.in_step([gate, up]), down
        self._staged = gpu, self._shape, (gate, up, down), name, dtype, out_dtype, routes.constants
        self._kernels = _kernels(gpu, self._shape, readers, name, dtype, out_dtype, normed, routes.constants)
        *gate_up, self._down = map(jit.Fields.of, matrices, map(bias_argument, experts[4:]))
        self._gate_up: tuple[jit.Argument, ...] = *gate_up, float(alpha), float(limit)

    def launch(
        self,
        x: Tensor,
        routes: RoutesArgument,
        y: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """y = residual + scale * layer(norm(x)). Only the warp schedule takes a norm."""
        if x.shape[0] <= self._warp_tokens:
            self._by_warps(x, routes, (y, residual), norm, scale)
        elif self._kernels.gpu.matrix_units:
            self._by_tiles(x, routes, (y, residual), scale)
        else:
            self._by_stages(x, routes, (y, residual), scale)

    def _by_warps(self, x: Tensor, routes: RoutesArgument, output: Output, norm: Norm | None, scale: float) -> None:
        tokens, (_, top_k, hidden, width) = x.shape[0], self._shape
        (gate_up, gate_up_tiles), (down, down_tiles) = self._kernels.warp
        inner = x.new_empty(tokens * top_k * width, dtype=torch.float32)
        grid = tokens * top_k, ceil_div(width, gate_up_tiles.block_rows)
        gate_up.launch(grid, gate_up_tiles.threads, *input_arguments(x, norm), routes, *self._gate_up, inner)
        grid = tokens, ceil_div(hidden, down_tiles.block_rows)
        down.launch(grid, down_tiles.threads, inner, routes, self._down, output, scale)

    def _by_tiles(self, x: Tensor, routes: RoutesArgument, output: Output, scale: float) -> None:
        tokens, (_, top_k, hidden, width) = x.shape[0], self._shape
        (gate_up, gate_up_tiles), (down, down_tiles) = self._kernels.tile
        most = schedule.tile_tokens(self._shape, down_tiles)
        inner = x.new_empty(min(tokens, most) * top_k * width)
        for start in range(0, tokens, most):
            if start:
                x, routes, output = x[most:], _skip(routes, most), _skip(output, most)
            size = min(most, tokens - start)
            blocks, shared = self._kernels.gpu.multiprocessors, size * top_k * schedule.pair_bytes(down_tiles)
            gate_up.launch(blocks, gate_up_tiles.threads, x, size, routes, *self._gate_up, inner)
            blocks = ceil_div(hidden, down_tiles.rows)
            down.launch(blocks, down_tiles.threads, inner, size, routes, self._down, output, scale, shared=shared)

    def _by_stages(self, x: Tensor, routes: RoutesArgument, output: Output, scale: float) -> None:
        layer = _staged_layer(*self._staged, len(x) > staged.DECODE_TOKENS, staged.BUFFERS)
        size = ceil_div(len(x), ceil_div(len(x), layer.most_tokens))
        for start in range(0, len(x), size):
            part = x[start : start + size]
            layer.launch(part, _skip(routes, start), self._gate_up, self._down, _skip(output, start), scale)


def _skip(tensors: tuple[Tensor | None, ...], rows: int) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor[rows:] for tensor in tensors)
