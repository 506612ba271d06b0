"""The layer and its backward pass as custom ops, for autograd and `torch.compile`. Only the inputs are saved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.ops.moe.backward.launch import gradients
from warpsmith.ops.moe.backward.reference import Gradients
from warpsmith.ops.moe.layer import Activation, Experts, halves

# With no `up`, `gate` holds both.
_PARAMETERS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate, Tensor? gate_headers, str gate_format, "
    "Tensor? up, Tensor? up_headers, str up_format, Tensor down, Tensor? down_headers, str down_format, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, str activation, float alpha, float limit"
)
_NAMES = [parameter.split()[1] for parameter in _PARAMETERS.split(", ")]
# For each of the `Gradients`, the parameters that share its rows.
_OWNERS = ("x",), ("weights",), ("gate", "up"), ("down",), ("gate_bias", "up_bias"), ("down_bias",)


def define_op(layer: Callable[[Tensor, Experts, Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    op = torch.library.custom_op(
        "warpsmith::moe",
        lambda x, ids, weights, *flat: layer(x, _experts(x, *flat), ids, weights),
        mutates_args=(),
        schema=f"({_PARAMETERS}) -> Tensor",
    )
    op.register_fake(lambda x, *rest: x.new_empty(x.shape))
    op.register_autograd(_backward, setup_context=_save)
    return op


def _experts(x: Tensor, *flat: Any) -> Experts:
    first = formats.unflatten(flat[0], flat[1], flat[2], x.shape[1])
    gate, up = halves(first if flat[3] is None else (first, formats.unflatten(flat[3], flat[4], flat[5], x.shape[1])))
    down = formats.unflatten(flat[6], flat[7], flat[8], gate.shape[1])
    return Experts(gate, up, down, Activation(*flat[12:]), *flat[9:12])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved = zip(_NAMES, ctx.saved_tensors, ctx.others, strict=True)
    inputs = {name: other if tensor is None else tensor for name, tensor, other in saved}
    needed = {name for name, needs in zip(_NAMES, ctx.needs_input_grad, strict=True) if needs}
    wanted = [not needed.isdisjoint(owners) for owners in _OWNERS]
    results = iter(_backward_op(dy, wanted, *inputs.values()))
    found: dict[str, Tensor] = {}
    for owners, is_wanted in zip(_OWNERS, wanted, strict=True):
        if is_wanted:
            gradient, is_pair = next(results), len(owners) == 2 and inputs[owners[1]] is not None
            found |= dict(zip(owners, gradient.chunk(2, 1) if is_pair else [gradient], strict=False))
    return tuple(found[name] if name in needed else None for name in _NAMES)


def _wanted_gradients(dy: Tensor, wanted: list[bool], x: Tensor, ids: Tensor, weights: Tensor, *flat: Any) -> Any:
    found = gradients(dy, x, _experts(x, *flat), ids, weights, Gradients(*wanted))
    return [gradient for gradient, is_wanted in zip(found, wanted, strict=True) if is_wanted]


def _fake_gradients(dy: Tensor, wanted: list[bool], x: Tensor, ids: Tensor, weights: Tensor, *flat: Any) -> Any:
    count, hidden, rows = flat[0].shape[0], x.shape[1], flat[0].shape[1] * (1 if flat[3] is None else 2)
    shapes = x.shape, ids.shape, (count, rows, hidden), (count, hidden, rows // 2), (count, rows), (count, hidden)
    empty = [(weights if index == 1 else x).new_empty(shape) for index, shape in enumerate(shapes)]
    return [gradient for gradient, is_wanted in zip(empty, wanted, strict=True) if is_wanted]


_backward_op = torch.library.custom_op(
    "warpsmith::moe_backward",
    _wanted_gradients,
    mutates_args=(),
    schema=f"(Tensor dy, bool[] wanted, {_PARAMETERS}) -> Tensor[]",
)
_backward_op.register_fake(_fake_gradients)
