"""Describes layers to `kernels.cpp`, and calls it. The caller has checked the shapes, and keeps the tensors alive."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import addressof, byref, c_bool, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.errors import CapacityError
from warpsmith.formats import Weight
from warpsmith.jit.cpu import load_library, openmp_entry
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.cpu import structs
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.ops.attention import SelfAttention
    from warpsmith.ops.delta import DeltaHeads, DeltaState, GatedDelta
    from warpsmith.ops.linear import Stack
    from warpsmith.ops.moe import MoeLayer

DENSE = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")  # of moe.h
MAX_HEAD_DIM, MAX_GROUP = 512, 64  # of attention.h
DELTA_HEAD_DIMS = range(16, 257, 16)  # of delta.h
MAX_FUSED_TOKENS = 16  # more take a call for each layer, so that Ctrl-C need not wait for all of them

_FOLDER = Path(__file__).parent
_SIGNATURES = {  # after the threads: p is a pointer, i an int64, d a double
    "run_embed": "ppidp",
    "run_project": "pppipdp",
    "run_feed_forward": "ppppipdp",
    "run_attend": "ppppp",
    "run_delta": "ppppp",
    "run_layers": "ppippp",
}


class Cpu:
    """The kernels for one instruction set. Activations may be of any floating type; results are float32."""

    def __init__(self, options: Sequence[str]) -> None:
        self._options, self._library = options, load_library(_FOLDER / "kernels.cpp", options)
        self._library.instruction_set.restype, self._library.format_named.restype = c_char_p, c_void_p
        self.instruction_set: str = self._library.instruction_set().decode()
        types = {"p": c_void_p, "i": c_int64, "d": c_double}
        for name, signature in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes, function.restype = [c_void_p, *(types[code] for code in signature)], c_bool
        self._parallel = openmp_entry()
        self._formats: dict[str, int] = {}

    # ---- Ops

    def embed(self, table: Weight, tokens: Tensor, scale: float) -> Tensor:
        tokens, y = tokens.int().contiguous(), _floats(len(tokens), table.shape[1])
        return self._run("run_embed", byref(self._matrix(table)), tokens.data_ptr(), len(tokens), scale, y=y)

    def project(
        self, x: Tensor, weight: "Stack", bias: Tensor | None, norm: Norm | None, residual: Tensor | None, scale: float
    ) -> Tensor:
        layer, x, residual = self.describe_linear(weight, bias), _dense(x), _optional(residual)
        arguments = byref(layer), byref(describe_norm(norm)), x.data_ptr(), len(x), _address(residual), scale
        return self._run("run_project", *arguments, y=_floats(len(x), layer.rows))

    def feed_forward(
        self,
        x: Tensor,
        layer: "MoeLayer",
        shared: "MoeLayer | None",
        norm: Norm | None,
        residual: Tensor | None,
        scale: float,
    ) -> Tensor:
        layers, x, residual = (self.describe_moe(layer), self.describe_moe(shared)), _dense(x), _optional(residual)
        arguments = byref(describe_norm(norm)), x.data_ptr(), len(x), _address(residual), scale
        return self._run("run_feed_forward", *layers, *arguments, y=_floats(*x.shape))

    @staticmethod
    def can_attend(attention: "SelfAttention", cache_dtype: torch.dtype) -> bool:
        return cache_dtype in DENSE and attention.heads.head_dim <= MAX_HEAD_DIM and attention.heads.group <= MAX_GROUP

    def attend(self, qkv: Tensor, attention: "SelfAttention", cache: Sequence[Tensor], batch: ForwardBatch) -> Tensor:
        qkv, heads = _dense(qkv), attention.heads
        described = describe_attention(attention), self._cache(*cache), _batch(batch)
        y = _floats(len(qkv), heads.query * heads.head_dim)
        return self._run("run_attend", *map(byref, described), qkv.data_ptr(), y=y)

    @staticmethod
    def can_scan(heads: "DeltaHeads") -> bool:
        return heads.head_dim_k in DELTA_HEAD_DIMS and heads.head_dim_v in DELTA_HEAD_DIMS

    def gated_delta_rule(
        self, projected: Tensor, layer: "GatedDelta", state: "DeltaState", batch: ForwardBatch, l2_epsilon: float
    ) -> Tensor:
        heads, projected = layer.heads, _dense(projected)
        sizes = heads.key, heads.value, heads.head_dim_k, heads.head_dim_v, heads.conv_kernel
        tables = map(_address, (layer.convolution, layer.decay_rate, layer.decay_bias))
        described = (
            structs.GatedDelta(*sizes, heads.tiled, heads.sigmoid_gate, *tables, describe_norm(layer.norm), l2_epsilon),
            structs.DeltaState(self._format(DENSE[state.conv_state.dtype]), *(each.data_ptr() for each in state)),
            _batch(batch),
        )
        y = _floats(len(projected), heads.values)
        return self._run("run_delta", *map(byref, described), projected.data_ptr(), y=y)

    def run_layers(
        self, x: Tensor, layers: "ctypes.Array[structs.Layer]", batch: ForwardBatch, cache: Sequence[Sequence[Tensor]]
    ) -> Tensor:
        """Whole layers, each with its keys and values in `cache`."""
        x, caches = _dense(x), (structs.KvCache * len(layers))(*itertools.starmap(self._cache, cache))
        described, count = _batch(batch), len(layers) if len(x) <= MAX_FUSED_TOKENS else 1
        for first in range(0, len(layers), count):
            arguments = byref(layers[first]), byref(caches[first]), count, byref(described), x.data_ptr()
            x = self._run("run_layers", *arguments, y=_floats(*x.shape))
        return x

    def _run(self, name: str, *arguments: Any, y: Tensor) -> Tensor:
        threads = structs.Threads(self._parallel, torch.get_num_threads() if self._parallel else 1)
        if len(y) and not getattr(self._library, name)(byref(threads), *arguments, y.data_ptr()):
            raise CapacityError(f"the host has no memory left for the activations of {len(y)} tokens")
        return y

    # ---- Descriptions

    def describe_linear(self, weight: "Stack", bias: Tensor | None) -> structs.Linear:
        layer = structs.Linear()
        for index, part in enumerate(weight if isinstance(weight, tuple) else (weight,)):
            rows = part.shape[0]
            layer.parts[index] = self._projection(part, None if bias is None else bias[layer.rows : layer.rows + rows])
            layer.count, layer.rows = index + 1, layer.rows + rows
        return layer

    def describe_moe(self, layer: "MoeLayer | None") -> int | None:
        """The address of a description that lives as long as the layer."""
        if layer is None:
            return None
        if (self,) not in layer.memo:
            layer.memo[self,] = self._moe(layer)
        return addressof(layer.memo[self,])

    def _moe(self, layer: "MoeLayer") -> structs.Moe:
        experts, routing = layer.experts, layer.routing
        name, alpha, limit = experts.activation
        projections = map(self._projection, experts[:3], (experts.gate_bias, experts.up_bias, experts.down_bias))
        moe = structs.Moe(*projections, experts.down.shape[0], ACTIVATIONS.index(name), alpha, limit)
        if layer.router is not None and routing is not None:
            moe.router = self.describe_linear(layer.router, layer.router_bias)
            moe.router_norm = describe_norm(layer.router_norm)
            groups = routing.groups or 1, routing.top_groups or 1, 2 if routing.group_score == "top2" else 1
            tables = _address(routing.selection_bias), _address(routing.expert_scales)
            rule = routing.top_k, routing.scoring == "softmax", routing.renormalize
            moe.routing = structs.Routing(*rule, *groups, *tables, routing.scale)
        return moe

    def _projection(self, weight: Weight, bias: Tensor | None) -> structs.Projection:
        if bias is None:
            return structs.Projection(self._matrix(weight))
        return structs.Projection(self._matrix(weight), self._matrix(bias.unsqueeze(-2)))

    def _matrix(self, weight: Weight) -> structs.Matrix:
        """[rows, width], or [experts, rows, width]."""
        codes, headers, format = formats.flatten(weight)
        shape, strides = weight.shape, codes.stride()
        assert strides[-1] == 1 or codes.shape[-1] == 1
        if headers is None:
            size = codes.itemsize
            plane = self._format(DENSE[codes.dtype]), codes.data_ptr(), None
            return structs.Matrix(*plane, strides[0] * size, 0, strides[-2] * size, 0, *shape[-2:])
        planes, others = (self._format(format), codes.data_ptr(), headers.data_ptr()), headers.stride()
        return structs.Matrix(*planes, strides[0], others[0], strides[-3], others[-3], *shape[-2:])

    def _cache(self, keys: Tensor, values: Tensor) -> structs.KvCache:
        return structs.KvCache(self._format(DENSE[keys.dtype]), keys.data_ptr(), values.data_ptr())

    def _format(self, name: str) -> int:
        """The address of a `Format` of formats.h."""
        if name not in self._formats:
            self._formats[name] = self._library.format_named(name.encode()) or self._from_device_reader(name)
        return self._formats[name]

    def _from_device_reader(self, name: str) -> int:
        options = *self._options, f"-DREADER={formats.reader_of(name).name}"
        return addressof(c_void_p.in_dll(load_library(_FOLDER / "device_reader" / "format.cpp", options), "format"))


def describe_norm(norm: Norm | None) -> structs.Norm:
    return structs.Norm() if norm is None else structs.Norm(_address(norm.weight), len(norm.weight), norm.epsilon)


def describe_attention(layer: "SelfAttention") -> structs.Attention:
    heads, rope = layer.heads, layer.rope
    return structs.Attention(
        *(heads.query, heads.key_value, heads.head_dim, heads.gated, heads.values_from_keys),
        layer.scale,
        *(_address(rope.table), rope.context, rope.dim, rope.interleaved),
        *map(describe_norm, (layer.query_norm, layer.key_norm)),
        -1 if layer.value_epsilon is None else layer.value_epsilon,
        layer.clip or math.inf,
        min(layer.window or 0, rope.context),
        _address(layer.sinks),
    )


def _batch(batch: ForwardBatch) -> structs.Batch:
    tables = batch.page_table, batch.windowed.page_table
    addresses = _address(batch.positions, torch.int32), _address(batch.cu_seqlens_q, torch.int32)
    assert all(table.dtype == torch.int32 and (table.stride(1) == 1 or table.shape[1] == 1) for table in tables)
    return structs.Batch(
        *(len(batch.positions), batch.num_decode * batch.width, batch.width, batch.first_key),
        *(*addresses, *(table.data_ptr() for table in tables)),
        len(tables[0]) - batch.num_decode,
        tables[0].shape[1],
        *(table.stride(0) for table in tables),
        *(_address(each, torch.int32) for each in (batch.state_slots, batch.snapshots)),
    )


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    assert tensor.dtype == dtype
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _optional(x: Tensor | None) -> Tensor | None:
    return None if x is None else _dense(x)


def _floats(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.float32, device="cpu")
