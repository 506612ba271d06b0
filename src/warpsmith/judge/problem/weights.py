"""A model as a function of its weights, so that they can be drawn afresh like any other input."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from warpsmith.judge.problem.randomness import varied

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class Weight:
    """A parameter, a buffer or a plain tensor attribute, and every place where the model keeps it."""

    name: str
    tensor: torch.Tensor
    prepare: Callable[[torch.Tensor], torch.Tensor] | None
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    def drawn(self) -> torch.Tensor:
        """The value for one draw. Buffers and attributes that are structure, such as a mask, are not varied."""
        learned = isinstance(self.tensor, nn.Parameter) or self.name.endswith(_STATISTICS)
        return varied(self.tensor.detach()) if learned else self.tensor.detach()


def weights_of(model: nn.Module) -> list[Weight]:
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules():
        for table, key, prepare in _places(module):
            name = f"{prefix}.{key}".removeprefix(".")
            weights.setdefault(id(table[key]), Weight(name, table[key], prepare)).places.append((table, key))
    return list(weights.values())


class ModelFunction:
    """A model as a function that takes the arguments of `forward`, then one weight for each of `shapes`."""

    def __init__(self, model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.model, self._targets = model, _match(weights_of(model), shapes)
        pairs = zip(shapes, self._targets, strict=True)
        if lost := [f"{name} {list(shapes[name])}" for name, target in pairs if target is None]:
            message = f"{type(model).__name__} has no weight of the shape of {', '.join(lost)}, and so ignores it"
            warnings.warn_explicit(message, UserWarning, type(model).__name__, 0)

    def __call__(self, *inputs: Any) -> Any:
        arguments = self.place_weights(inputs)
        with torch.no_grad():
            return self.model(*arguments)

    def place_weights(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Put the weights into the model, and return the arguments of `forward`."""
        count = len(inputs) - len(self._targets)
        for weight, tensor in zip(self._targets, inputs[count:], strict=True):
            if weight is not None:
                for table, key in weight.places:
                    table[key] = weight.prepare(tensor) if weight.prepare else tensor
        return inputs[:count]


def _places(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Callable[[torch.Tensor], torch.Tensor] | None]]:
    # cuDNN moves a recurrent layer's weights into one block, which it may do to an alias but not to an input.
    alias = torch.Tensor.detach if isinstance(module, nn.RNNBase) else None
    for key, parameter in module._parameters.items():
        if parameter is not None:
            yield module._parameters, key, alias
    for key, buffer in module._buffers.items():
        # A norm in training mode writes its running statistics, and its output does not depend on them.
        if buffer is not None and not (module.training and key in _STATISTICS):
            yield module._buffers, key, None
    for key, attribute in vars(module).items():
        if isinstance(attribute, torch.Tensor):  # a hidden state, which `forward` may overwrite
            yield vars(module), key, torch.Tensor.clone


def _match(weights: list[Weight], shapes: Mapping[str, tuple[int, ...]]) -> list[Weight | None]:
    """Find the model's weight for each of `shapes`: by name, then by the name's last word, then in order.

    Solutions often keep `conv.weight` as `weight`.
    """
    spare = {weight.name: weight for weight in weights}
    matched: dict[str, Weight] = {}
    matchers: tuple[Callable[[str], str], ...] = (
        str,
        lambda name: name.replace("_", ".").split(".")[-1],
        lambda _: "",
    )
    for key_of in matchers:
        for name, shape in shapes.items():
            if name not in matched:
                alike = (key for key in spare if spare[key].tensor.shape == shape and key_of(key) == key_of(name))
                if (key := next(alike, None)) is not None:
                    matched[name] = spare.pop(key)
    return [matched.get(name) for name in shapes]
