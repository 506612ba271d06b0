"""The launches of one MoE layer."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import ArgumentError
from warpsmith.jit.sizes import ceil_div
from warpsmith.offload.table import NO_TABLE, ExpertTable
from warpsmith.ops import staged
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.moe import grouped, schedule
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.schedule import Bucket, Shape
from warpsmith.ops.moe.shared_expert import NO_SHARED, Shared, SharedForm
from warpsmith.ops.moe.staged import StagedLayer
from warpsmith.ops.norm import Norm, input_arguments
from warpsmith.ops.route import Routing
from warpsmith.ops.tiles import Tiles

HERE = Path(__file__).parent
Constants = tuple[tuple[str, Any], ...]
RoutesArgument = tuple[Tensor | None, ...]
Output = tuple[Tensor | None, ...]  # the result and the residual
Arguments = tuple[jit.Argument, ...]
Prepared = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # of x, ids, weights and the result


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
        """For the warp schedule only. After the experts' logits may come that of a shared expert's gate."""
        constants = ("ROUTES_ITSELF", 1), ("LOGITS", logits.shape[1]), *routing.constants(logits.dtype, logits.shape[1])
        return Routes((logits, routing.bias_argument(), None), routing.top_k, constants)

    @staticmethod
    def from_scores(scores: Tensor, routing: Routing, stream: Tensor, epsilon: float) -> "Routes":
        """From a `FoldedRouter`: the logits, but for the norm's division by the root mean square of the `stream`."""
        argument, top_k, constants = Routes.from_logits(scores, routing)
        return Routes((*argument[:2], stream), top_k, (*constants, ("STREAM_EPSILON", float(epsilon))))


DENSE = Routes((None, None), 1, (("ROUTES_ITSELF", 0), ("ID", torch.int32), ("WEIGHT", torch.float32)))


class Half(NamedTuple):
    """One of a layer's two launches."""

    kernel: jit.Kernel
    threads: int
    row_blocks: int
    tiles: Tiles


@functools.cache
def _halves(
    gpu: jit.Gpu,
    shape: Shape,
    readers: tuple[formats.Reader, ...],
    activation: str,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    routes: Constants,
    bucket: Bucket,
    offloaded: bool = False,
    shared: SharedForm | None = None,
) -> tuple[Half, Half]:
    (gate, up), down = formats.in_step(readers[:2]), readers[2]
    slots, shared_readers = shared or (0, readers)
    first, second = schedule.tiles(gpu, shape, max(gate, up, key=lambda reader: reader.bits), down, bucket, slots)
    common = dict(routes, ELEMENT=dtype, MAX_PAIRS=schedule.MAX_PAIRS, OFFLOADED=offloaded)
    common |= {name.upper(): size for name, size in shape._asdict().items()}  # EXPERTS may be under LOGITS

    def half(name: str, tiles: Tiles, row_blocks: int, **own: jit.Constant) -> Half:
        kernel = gpu.kernel(HERE / f"{bucket.schedule}_{name}.cu", **common, **tiles.constants(), **own)
        return Half(kernel, tiles.threads, row_blocks, tiles)

    normed = bucket is Bucket.FUSED
    gate_up = {"GATE_READER": gate.name, "UP_READER": up.name, "ACTIVATION": activation}
    down_only = {"READER": down.name}
    if bucket.schedule == "gemv":
        common["SHARED_SLOTS"] = slots
        gate_up["SHARED_GATE_READER"], gate_up["SHARED_UP_READER"] = (
            reader.name for reader in formats.in_step(shared_readers[:2])
        )
        down_only["SHARED_READER"] = shared_readers[2].widened(down.run).name
    down_rows = second.block_rows if bucket.schedule == "gemv" else second.rows
    return (
        half(
            "gate_up",
            first,
            ceil_div(shape.inner, first.block_rows),
            **gate_up,
            INPUT=torch.float32 if normed else dtype,
            NORMED=normed,
        ),
        half("down", second, ceil_div(shape.hidden, down_rows), **down_only, OUTPUT=out_dtype),
    )


_staged_layer = functools.cache(StagedLayer)


def reads_offloaded(gpu: jit.Gpu, shape: Shape, tokens: int) -> bool:
    """Whether a layer reads offloaded experts where they lie. The grouped and the staged kernels cannot."""
    return schedule.reads_in_place(gpu, shape, tokens) and not grouped.suits(gpu, shape, tokens)


class Layer:
    """A layer's launches for one token count, worked out in advance. It keeps no weight alive."""

    def __init__(
        self,
        gpu: jit.Gpu,
        experts: Experts,
        routes: Routes,
        tokens: int,
        dtypes: tuple[torch.dtype, torch.dtype],
        normed: bool = False,
        table: ExpertTable | None = None,
        shared: Shared | None = None,
    ) -> None:
        """`dtypes` are the model's and the result's. With a `table`, the weights are read from its records.

        Only the warp schedule takes a `shared` expert.
        """
        count, hidden, inner = experts.down.shape
        self._gpu, self._tokens, self._shape = gpu, tokens, Shape(count, routes.top_k, hidden, inner)
        self._grouped = None
        if table is not None and not reads_offloaded(gpu, self._shape, tokens):
            raise ArgumentError(f"the kernels for {tokens} tokens cannot read offloaded experts; gather them first")
        if grouped.suits(gpu, self._shape, tokens):
            self._grouped = grouped.GroupedLayer(gpu, experts, routes.top_k, routes.constants, tokens, dtypes)
            return
        readers, matrices = zip(*map(formats.describe, experts[:3]), strict=True)
        name, alpha, limit = experts.activation
        *gate_up, self._down = map(
            jit.Fields.of, table.matrices if table else matrices, map(bias_argument, experts[4:])
        )
        self._table = table.argument if table else NO_TABLE
        self._slots = routes.top_k + (shared.form.slots if shared else 0)
        self._inner_values = tokens * self._slots * inner
        self._shared = shared.arguments if shared else NO_SHARED
        self._gate_up: tuple[jit.Argument, ...] = *gate_up, float(alpha), float(limit)

        kind = gpu, self._shape, readers, name, *dtypes, routes.constants
        bucket = schedule.bucket(gpu, self._shape, tokens, normed)
        self._warps = bucket.schedule == "gemv"
        if self._warps or gpu.has_tensor_cores:
            self._halves = _halves(*kind, bucket, table is not None, shared.form if shared else None)
        else:
            self._staged = _staged_layer(*kind, tokens > staged.DECODE_TOKENS, staged.BUFFERS)

    def launch(
        self, x: Tensor, routes: RoutesArgument, output: Output, norm: Norm | None = None, scale: float = 1.0
    ) -> None:
        """result = residual + scale * layer(norm(x)). Only one token can have a norm."""
        if self._grouped:
            self._in_parts(self._grouped.launch, self._grouped.max_tokens, x, routes, output, scale)
        elif self._warps:
            inner = x.new_empty(self._inner_values, dtype=torch.float32)
            for half, grid, arguments in self._by_warps(input_arguments(x, norm), inner, routes, output, scale):
                half.kernel.launch(grid, half.threads, *arguments)
        elif self._gpu.has_tensor_cores:
            self._in_parts(
                self._by_tiles, schedule.tile_tokens(self._shape, self._halves[1].tiles), x, routes, output, scale
            )
        else:
            self._in_parts(self._by_stages, self._staged.max_tokens, x, routes, output, scale)

    def launch_alone(self, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
        self.launch(x, (ids, weights), (y, None))

    def prepare(self, device: torch.device) -> Prepared:
        """`launch_alone` for many eager calls, where the host may take longer than the kernels."""
        if self._grouped or not self._warps:
            return self.launch_alone
        values, ids, weights, result, between = map(jit.Later, range(5))
        first, second = (
            half.kernel.prepare(grid, half.threads, *arguments)
            for half, grid, arguments in self._by_warps(
                (values, None, 0.0), between, (ids, weights), (result, None), 1.0
            )
        )
        new_floats = torch.empty(0, dtype=torch.float32, device=device).new_empty  # quicker than naming the type

        def launch(x: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
            tensors = x, ids, weights, y, new_floats(self._inner_values)
            first(tensors)
            second(tensors)

        return launch

    def _by_warps(
        self, x: Arguments, inner: jit.Argument, routes: Arguments, output: Arguments, scale: float
    ) -> Iterator[tuple[Half, tuple[int, int, int], Arguments]]:
        """Each launch's kernel, grid and arguments."""
        (gate_up, down), table, shared = self._halves, self._table, self._shared
        grid = self._tokens * self._slots, gate_up.row_blocks, 1
        yield gate_up, grid, (*x, routes, *self._gate_up, inner, table, shared[0])
        yield down, (self._tokens, down.row_blocks, 1), (inner, routes, self._down, output, scale, table, shared[1])

    def _in_parts(
        self, launch: Callable[..., None], most: int, x: Tensor, routes: RoutesArgument, output: Output, scale: float
    ) -> None:
        if self._tokens <= most:
            launch(x, routes, output, scale)
            return
        size = ceil_div(self._tokens, ceil_div(self._tokens, most))
        for start in range(0, self._tokens, size):
            launch(x[start : start + size], _skip(routes, start), _skip(output, start), scale)

    def _by_tiles(self, x: Tensor, routes: RoutesArgument, output: Output, scale: float) -> None:
        (gate_up, down), tokens = self._halves, x.shape[0]
        pairs = tokens * self._shape.top_k
        inner, shared = x.new_empty(pairs * self._shape.inner), pairs * schedule.pair_bytes(down.tiles)
        first = x, tokens, routes, *self._gate_up, inner, self._table
        gate_up.kernel.launch(self._gpu.num_sms, gate_up.threads, *first)
        second = inner, tokens, routes, self._down, output, scale, self._table
        down.kernel.launch(down.row_blocks, down.threads, *second, shared=shared)

    def _by_stages(self, x: Tensor, routes: RoutesArgument, output: Output, scale: float) -> None:
        self._staged.launch(x, routes, self._gate_up, self._down, output, scale)


def _skip(tensors: tuple[Tensor | None, ...], rows: int) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor[rows:] for tensor in tensors)
