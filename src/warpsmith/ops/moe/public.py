"""`warpsmith.moe`."""

from typing import Any

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.ops import checks
from warpsmith.ops.moe import arguments, plan
from warpsmith.ops.moe.arguments import Halves, WeightHalves, halves
from warpsmith.ops.moe.experts import Activation, Experts
from warpsmith.ops.moe.library import by_sorting, library_is_faster
from warpsmith.ops.moe.plan import Routes
from warpsmith.ops.moe.training.autograd import define_op
from warpsmith.ops.tracing import needs_custom_op

# Checking the arguments and planning the launches costs more than a small layer's kernels take. So a plan is
# remembered under all that it depends on: where the weights lie, and the form of everything else.
_plans: dict[tuple[object, ...], plan.Prepared] = {}
MAX_PLANS = 4096


def moe(
    x: Tensor,
    gate_up: WeightHalves,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Halves | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its slots of weight * down(activation(gate(x), up(x))), in FP32.

    x is [tokens, hidden]. gate_up is [experts, 2 * inner, hidden] with the gate rows first, or a pair (gate, up);
    down is [experts, hidden, inner]. Their biases have the same shapes less the last dimension. ids (int32 or
    int64) and weights are [tokens, top_k]; an id that names no expert adds nothing. `activation` is "silu", "gelu",
    "gelu_tanh" or "swiglu_oai", which alone uses `alpha` and `limit`.

    It is differentiable once, for x, the routing weights, the biases and every matrix that is not quantised.
    """
    key: tuple[object, ...] | None = None
    if not needs_custom_op(x, weights, gate_up, down, gate_up_bias, down_bias, out):
        try:
            key = _key(x, ids, weights, gate_up, down), activation, alpha, limit
            if not (out is gate_up_bias is down_bias is None):
                key += _form(out), _place(gate_up_bias), _place(down_bias)
            layer = _plans.get(key)
        except (AttributeError, TypeError, RuntimeError):  # arguments that no plan could be for, which the checks name
            key, layer = (), None
        if layer:
            return _launch(layer, x, ids, weights, out)

    function = Activation(activation, alpha, limit)
    arguments.check(x, gate_up, down, ids, weights, function, gate_up_bias, down_bias, out)
    gate, up = halves(gate_up)
    gate_bias, up_bias = (None, None) if gate_up_bias is None else halves(gate_up_bias)
    if key is not None:
        return _moe(x, Experts(gate, up, down, function, gate_bias, up_bias, down_bias), ids, weights, out, key)
    # One tensor stays whole, or autograd would copy the halves of its gradient together.
    whole = isinstance(gate_up, Tensor)
    first = (gate_up, None, "", None, None, "") if whole else (*formats.flatten(gate), *formats.flatten(up))
    matrices = *first, *formats.flatten(down)
    return _deliver(_moe_op(x, ids, weights, *matrices, gate_bias, up_bias, down_bias, *function), out)


def _key(x: Tensor, ids: Tensor, weights: Tensor, gate_up: WeightHalves, down: Weight) -> tuple[object, ...]:
    gpu = ids.device == weights.device == (device := x.device) and jit.gpu_for(device)
    return gpu, x.shape, x.dtype, ids.shape, ids.dtype, weights.shape, weights.dtype, _place(gate_up), _place(down)


def _form(tensor: Any) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def _place(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, formats.Quantized):
        codes, headers, format = formats.flatten(value)
        return _place(codes), _place(headers), format, value.shape
    if not isinstance(value, (tuple, list)) and value is not None:
        raise TypeError
    return None if value is None else tuple(map(_place, value))


def _moe(
    x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, out: Tensor | None = None, key: tuple[object, ...] = ()
) -> Tensor:
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is None or x.shape[0] == 0 or library_is_faster(gpu, experts, ids):
        return _deliver(by_sorting(x, experts, ids, weights).to(x.dtype) if x.shape[0] else torch.empty_like(x), out)
    if weights.dtype == torch.float64:
        weights, key = weights.float(), ()
    layer = plan.Layer(gpu, experts, Routes.given(ids, weights), x.shape[0], (x.dtype, x.dtype))
    if not key:
        return _launch(layer.launch_alone, x, ids, weights, out)
    if len(_plans) >= MAX_PLANS:
        _plans.clear()
    _plans[key] = prepared = layer.prepare(x.device)
    return _launch(prepared, x, ids, weights, out)


def _launch(layer: plan.Prepared, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
    x = checks.packed(x)
    y = out if out is not None and _writable(out, x) else torch.empty_like(x)
    layer(x, ids.contiguous(), weights.contiguous(), y)
    return y if out is None else _deliver(y, out)


def _writable(out: Tensor, x: Tensor) -> bool:
    """Many tokens take several rounds of launches, and one must not overwrite the input of the next."""
    aligned = out.is_contiguous() and out.data_ptr() % formats.MAX_LOAD_BYTES == 0
    return aligned and not 0 < abs(out.data_ptr() - x.data_ptr()) < x.nbytes


def _deliver(y: Tensor, out: Tensor | None) -> Tensor:
    if y is out:  # autograd may have saved its old values, and cannot see what a kernel writes
        torch.autograd.graph.increment_version(y)
        return y
    return y if out is None else out.copy_(y)


_moe_op = define_op(_moe)
