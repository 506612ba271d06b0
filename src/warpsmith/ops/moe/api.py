"""`warpsmith.moe`: its checks, and its way through a plan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight
from warpsmith.ops import checks
from warpsmith.ops.moe import trial
from warpsmith.ops.moe.backward.autograd import define_op
from warpsmith.ops.moe.decode import GemvLauncher, SkinnyLauncher
from warpsmith.ops.moe.imma import ImmaLauncher
from warpsmith.ops.moe.launcher import KernelSpec, Launcher, Prepared
from warpsmith.ops.moe.layer import ACTIVATIONS, Activation, Experts, Halves, Routes, WeightHalves, halves
from warpsmith.ops.moe.prefill import GroupedGemmLauncher, SimtGemmLauncher
from warpsmith.ops.moe.reference import by_grouped_mm, reference
from warpsmith.ops.moe.select import Kind, select
from warpsmith.ops.route.routing import MAX_EXPERTS, MAX_SLOTS
from warpsmith.ops.tracing import needs_custom_op

LAUNCHERS: dict[Kind, type[Launcher]] = {
    Kind.GEMV: GemvLauncher,
    Kind.IMMA: ImmaLauncher,
    Kind.SKINNY_GEMM: SkinnyLauncher,
    Kind.GROUPED_GEMM: GroupedGemmLauncher,
    Kind.SIMT_GEMM: SimtGemmLauncher,
}
BY_PYTORCH: dict[Kind, Callable[[Tensor, Experts, Tensor, Tensor], Tensor]] = {
    Kind.REFERENCE: reference,
    Kind.GROUPED_MM: by_grouped_mm,
}

# Checking the arguments and binding the weights takes longer than a small layer's kernels do. So the launches are
# remembered under all that they depend on: where the weights lie, and the shapes and types of everything else.
_prepared: dict[tuple[object, ...], Prepared] = {}
_MAX_PREPARED = 4096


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
            layer = _prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):  # arguments that no plan could be for, which the checks name
            key, layer = (), None
        if layer:
            return _launch(layer, x, ids, weights, out)

    function = Activation(activation, alpha, limit)
    _check(x, gate_up, down, ids, weights, function, gate_up_bias, down_bias, out)
    gate, up = halves(gate_up)
    gate_bias, up_bias = (None, None) if gate_up_bias is None else halves(gate_up_bias)
    if key is not None:
        return _moe(x, Experts(gate, up, down, function, gate_bias, up_bias, down_bias), ids, weights, out, key)
    # One tensor stays whole, or autograd would copy the halves of its gradient together.
    whole = isinstance(gate_up, Tensor)
    first = (gate_up, None, "", None, None, "") if whole else (*formats.flatten(gate), *formats.flatten(up))
    matrices = *first, *formats.flatten(down)
    return _deliver(_moe_op(x, ids, weights, *matrices, gate_bias, up_bias, down_bias, *function), out)


def _check(
    x: Tensor,
    gate_up: WeightHalves,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    gate_up_bias: Halves | None,
    down_bias: Tensor | None,
    out: Tensor | None,
) -> None:
    tokens, hidden = checks.check_activations("x", x, ["tokens", "hidden"]).shape
    count, _, intermediate = checks.check_weight("down", down, ["experts", hidden, "inner"], x).shape
    checks.check_count("the number of experts in down", int(count), MAX_EXPERTS)
    for name, weight, rows in _parts("gate_up", gate_up, intermediate):
        checks.check_weight(name, weight, [count, rows, hidden], x)

    top_k = checks.check_tensor("ids", ids, [tokens, "top_k"], (torch.int32, torch.int64), x.device).shape[1]
    checks.check_count("the number of slots in ids", int(top_k), MAX_SLOTS)
    checks.check_tensor("weights", weights, [tokens, top_k], checks.FLOATS, x.device)

    checks.check_choice("activation", activation.name, ACTIVATIONS)
    checks.check_number("alpha", activation.alpha)
    if activation.limit != float("inf"):
        checks.check_number("limit", activation.limit)
    if gate_up_bias is not None:
        for name, bias, rows in _parts("gate_up_bias", gate_up_bias, intermediate):
            checks.check_tensor(name, bias, [count, rows], [x.dtype], x.device)
    if down_bias is not None:
        checks.check_tensor("down_bias", down_bias, [count, hidden], [x.dtype], x.device)
    if out is not None:
        checks.check_tensor("out", out, [tokens, hidden], [x.dtype], x.device)


def _parts(name: str, value: object, intermediate: int) -> list[tuple[str, object, int]]:
    if not isinstance(value, tuple | list):
        return [(name, value, 2 * intermediate)]
    if len(value) != 2:
        raise ArgumentError(f"{name} holds {len(value)} items; it should be one tensor or a pair (gate, up)")
    return [(f"{name}[{index}]", part, intermediate) for index, part in enumerate(value)]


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
    tokens, gpu, traits = x.shape[0], checks.kernels_for(x, x.dtype), experts.traits(ids.shape[1], x.dtype)
    if tokens == 0:
        return _deliver(torch.empty_like(x), out)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, _moe, traits, experts, ids, weights)
    plan = select(gpu, traits, tokens)
    if plan.kind in BY_PYTORCH:
        return _deliver(BY_PYTORCH[plan.kind](x, experts, ids, weights).to(x.dtype), out)
    assert gpu is not None
    if weights.dtype == torch.float64:
        weights, key = weights.float(), ()
    spec = KernelSpec(gpu, traits, plan, Routes.given(ids, weights).constants, experts.activation.name, x.dtype)
    launcher = LAUNCHERS[plan.kind](spec, experts)
    if not key:
        return _launch(launcher.launch_alone, x, ids, weights, out)
    if len(_prepared) >= _MAX_PREPARED:
        _prepared.clear()
    _prepared[key] = prepared = launcher.prepare(tokens, x.device)
    return _launch(prepared, x, ids, weights, out)


def _launch(layer: Prepared, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
    x = checks.packed(x)
    y = out if out is not None and _writable(out, x) else torch.empty_like(x)
    layer(x, ids.contiguous(), weights.contiguous(), y)
    return y if out is None else _deliver(y, out)


def _writable(out: Tensor, x: Tensor) -> bool:
    """Whether kernels can write `out`. One round of launches must not overwrite the input of the next."""
    aligned = out.is_contiguous() and out.data_ptr() % formats.MAX_LOAD_BYTES == 0
    return aligned and not 0 < abs(out.data_ptr() - x.data_ptr()) < x.nbytes


def _deliver(y: Tensor, out: Tensor | None) -> Tensor:
    if y is out:  # autograd may have saved its old values, and cannot see what a kernel writes
        torch.autograd.graph.increment_version(y)
        return y
    return y if out is None else out.copy_(y)


_moe_op = define_op(_moe)
