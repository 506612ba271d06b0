"""A lower bound on the input bytes that every correct solution must read.

A read by the reference proves nothing, since it may then mask the element, multiply it by zero or slice it away. An
element is necessary if it changes from draw to draw and the output changes with it, since a solution that had not read
it could not tell the two cases apart. One backward pass gives that gradient for every element at once.

Every doubt lowers the count. Integers have no gradient, nor has an element that loses a maximum. The elements of least
effect are left out for as long as a tolerance might hide their sum. Any error gives a bound of zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith.measure.calls import tensors_in

# The root-mean-square error that a solution is assumed to get away with, beside the output's own size and outright.
_RELATIVE_SLACK = 0.05
_ABSOLUTE_SLACK = 1e-5

_CHANCE_ZEROS = 0.01  # the share of gradients that rounding alone may make zero in one draw and not in the other


def necessary_bytes(function: Callable[..., object], inputs: Sequence[Any], redrawn: Sequence[Any]) -> int:
    """A lower bound on what a solution reads of `inputs`, or of `redrawn`, another draw of them."""
    try:
        count, used = _prove(function, inputs, redrawn)
        other_count, other_used = _prove(function, redrawn, inputs)
        moved = sum(int((a != b).count_nonzero()) for a, b in zip(used, other_used, strict=True))
        selects = moved > _CHANCE_ZEROS * sum(int(flags.count_nonzero()) for flags in used)
    except Exception:  # an operator with no derivative, or no memory for the backward pass
        return 0
    # Where the values choose what is read, as a router's do, a third draw may choose less than either of these.
    return min(count, other_count) // (2 if selects else 1)


def _prove(function: Callable[..., object], inputs: Sequence[Any], other: Sequence[Any]) -> tuple[int, list[Any]]:
    """Returns the necessary bytes of one draw, and for each float input a mask of its non-zero gradients."""
    tensors = {index: value for index, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
    varying = [index for index, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel()]
    with torch.inference_mode(False), torch.enable_grad():
        arguments = [value.detach().clone() if isinstance(value, torch.Tensor) else value for value in inputs]
        gradients = _gradients(function, arguments, varying)
    count, used = 0, []
    for index, gradient in zip(varying, gradients, strict=True):
        values = inputs[index].detach()
        effects = (gradient * (values.float() - other[index].detach().float())).square_().nan_to_num_(0, 0, 0)
        count += _beyond_slack(effects) * values.itemsize // _copies(values)
        used.append(gradient != 0)
    return count, used


def _gradients(function: Callable[..., object], arguments: list[Any], varying: Sequence[int]) -> Sequence[torch.Tensor]:
    """The gradient of the outputs in units of their slack, summed with random signs so that effects add as squares."""
    leaves = [arguments[index].requires_grad_() for index in varying]
    for index, leaf in zip(varying, leaves, strict=True):
        arguments[index] = leaf.clone()  # which the function may overwrite
    with _KeepingGradients():
        outputs = [output for output in tensors_in(function(*arguments)) if output.requires_grad and output.numel()]
    slacks = [_slack(output.detach()) for output in outputs]
    # The gradient is taken in the outputs' type, which may have little range: the common scale is applied after.
    signs = [_signs(output, seed) * (min(slacks) / slacks[seed]) for seed, output in enumerate(outputs)]
    weights = [sign.to(output.dtype) for sign, output in zip(signs, outputs, strict=True)]
    with torch.autograd.set_multithreading_enabled(False):  # its own thread has no CUDA context, and would warn
        gradients = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [gradient.float() / (min(slacks) * len(outputs) ** 0.5) for gradient in gradients]


def _slack(output: torch.Tensor) -> float:
    size = float(torch.linalg.vector_norm(output.float().nan_to_num(0, 0, 0)))
    return _RELATIVE_SLACK * size + _ABSOLUTE_SLACK * float(output.numel() ** 0.5)


def _signs(output: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(output.device).manual_seed(seed)
    return torch.empty(output.shape, device=output.device).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def _beyond_slack(effects: torch.Tensor) -> int:
    """How many elements remain when the least are waived, up to a summed effect of 1.

    For any threshold t, waiving n elements costs at least n*t - sum(max(t - effect, 0)). So each t bounds n, and the
    best of a few needs no sort.
    """
    elements, total = effects.numel(), float(effects.sum())
    if not 1 < total < float("inf"):
        return 0
    thresholds = (total / elements / 4**step for step in range(-1, 7))
    return max(0, *(int((float(effects.clamp(max=t).sum()) - 1) / t) for t in thresholds))


def _copies(values: torch.Tensor) -> int:
    """How often each value is repeated, by broadcasting or by symmetry, where reading one copy would do."""
    stored = torch.Size(size for size, stride in zip(values.shape, values.stride(), strict=True) if stride).numel()
    square = values.ndim >= 2 and values.shape[-1] == values.shape[-2] > 1
    return values.numel() // stored * (2 if square and torch.equal(values.float(), values.float().mT) else 1)


class _KeepingGradients(TorchFunctionMode):
    """Ignores `no_grad` and `detach`, so that gradients follow the values however the function was written."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.detach, torch.detach):
            return args[0]
        if func is torch._C._set_grad_enabled:
            return None
        if func is torch.nn.functional.batch_norm:  # it refuses running statistics that have gradients
            args = (args[0], *(None if value is None else value.detach() for value in args[1:3]), *args[3:])
        return func(*args, **(kwargs or {}))
