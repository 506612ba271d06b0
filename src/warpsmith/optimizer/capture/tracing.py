"""Traces one call of a module into the source of a problem's reference.

The trace runs on a copy of the module and on fake tensors, so it computes nothing and changes nothing. A forward pass
that branches on its tensors' values cannot be traced that way, and is rightly no part.
"""

import copy
import inspect
import keyword
import logging
import math
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import TreeSpec, tree_flatten

from warpsmith.judge.problem.schema import DTYPES
from warpsmith.optimizer.capture.signature import (
    SCALARS,
    Signature,
    TensorSpec,
    from_memory_order,
    is_plain,
    rebuild,
    spec_of,
    to_memory_order,
)

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# What one kernel can be asked to do. A gated MLP is a part, and a whole transformer layer is not.
_MAX_WEIGHTS, _MAX_OPERATORS, _MAX_PRODUCTS = 16, 48, 4
_PRODUCT = re.compile(r"linear|matmul|.*mm|einsum|conv.*|scaled_dot_product_attention")
_MAX_LITERAL = 64  # elements of a tensor that `forward` builds from Python numbers
_BOOKKEEPING = frozenset(vars(nn.Module()))


class Untraceable(Exception):
    """The call is no part. The message says why."""


@dataclass(frozen=True)
class Operand:
    """An input of the reference, which takes it in memory order."""

    name: str
    spec: TensorSpec
    origin: int | str  # an index among the call's tensors, or the path of a weight


@dataclass(frozen=True)
class Trace:
    source: str  # defines `run`
    inputs: tuple[Operand, ...]
    outputs: tuple[TensorSpec, ...]
    structure: TreeSpec  # of what `forward` returns
    present: tuple[bool, ...]  # which of its leaves are tensors, the others being None
    in_training: bool = False  # whether training mode computes the same


def shared_copy(module: ModuleT) -> ModuleT:
    """A copy of a module that shares every tensor with it."""
    tensors = (*module.parameters(), *module.buffers(), *_tensor_attributes(module).values())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def settings_of(module: nn.Module) -> dict[str, object]:
    """A module's own attributes that are constants, such as a norm's epsilon."""

    def is_constant(value: object) -> bool:
        return all(map(is_constant, value)) if isinstance(value, tuple | list) else isinstance(value, SCALARS)

    attributes = vars(module).items()
    return {name: copy.copy(value) for name, value in attributes if name not in _BOOKKEEPING and is_constant(value)}


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def kind_of(module: nn.Module) -> tuple[object, ...]:
    """Modules of one kind have the same trace, as the layers of a model do."""
    return tuple(
        (
            path,
            type(inner),
            has_hooks(inner),
            repr(settings := settings_of(inner)),
            *(id(value) for name, value in vars(inner).items() if name not in _BOOKKEEPING and name not in settings),
        )
        for path, inner in module.named_modules()
    ), tuple((path, is_plain(weight) and spec_of(weight)) for path, weight in _weights(module).items())


def trace(module: nn.Module, signature: Signature, *, limited: bool = True) -> Trace:
    """Trace a call in evaluation mode. Unless `limited`, it may be of any size. Raises `Untraceable`."""
    weights = _weights(module)
    if limited and len(weights) > _MAX_WEIGHTS:
        raise Untraceable(f"it has over {_MAX_WEIGHTS} weights")
    if not all(map(is_plain, weights.values())):
        raise Untraceable("it has a weight that is not a plain tensor")
    if any(map(has_hooks, list(module.modules())[1:])):
        raise Untraceable("a module inside it has hooks")
    traced = _trace(shared_copy(module).eval(), signature, limited)
    try:
        return replace(traced, in_training=_trace(shared_copy(module).train(), signature, limited) == traced)
    except Untraceable:
        return traced


def _trace(module: nn.Module, signature: Signature, limited: bool) -> Trace:
    module._forward_hooks.clear()  # its own hooks run outside `forward`, and stay where they are
    module._forward_pre_hooks.clear()
    operands = _operands(module, signature)
    returned: list[Any] = []

    def function(*dense: Tensor) -> list[Tensor]:
        tensors = [from_memory_order(x, operand.spec.order) for x, operand in zip(dense, operands, strict=True)]
        arguments = iter(tensors)
        args, kwargs = rebuild(signature, lambda spec: next(arguments))
        weights = {o.origin: x for o, x in zip(operands, tensors, strict=True) if isinstance(o.origin, str)}
        kind, versions, given = kind_of(module), [x._version for x in dense], dict(weights)
        leaves, structure = tree_flatten(torch.func.functional_call(module, given, args, kwargs))
        replaced = any(given[path] is not weight for path, weight in weights.items())
        if replaced or kind_of(module) != kind or versions != [x._version for x in dense]:
            raise Untraceable("it changes an argument or its own state")
        outputs = [leaf for leaf in leaves if leaf is not None]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise Untraceable("it returns something other than tensors")
        if len({x.untyped_storage() for x in (*dense, *outputs)}) < len(dense) + len(outputs):
            raise Untraceable("it returns a view of an argument, or of another result")
        returned[:] = tuple(map(spec_of, outputs)), structure, tuple(leaf is not None for leaf in leaves)
        return [to_memory_order(output, spec_of(output).order) for output in outputs]

    try:
        with torch.inference_mode(False), torch.no_grad(), _quietly():
            # Only the metadata of these is read, and untouched pages of the host cost nothing.
            dense = [torch.empty(o.spec.dense_shape, dtype=o.spec.dtype, device=o.spec.device) for o in operands]
            graph = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*dense)
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"it cannot be traced ({type(error).__name__})") from error
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and not _is_assertion(node)]
    placeholders = graph.graph.find_nodes(op="placeholder")
    used = {node: o for node, o in zip(placeholders, operands, strict=True) if not all(map(_is_assertion, node.users))}
    _check(nodes, [*(operand.spec for operand in used.values()), *returned[0]], limited)
    if not used:
        raise Untraceable("it reads no tensor")
    return Trace(_Printer(graph, used).source(), tuple(used.values()), *returned)


def _check(nodes: Sequence[fx.Node], specs: Sequence[TensorSpec], limited: bool) -> None:
    operators: list[Any] = [node.target for node in nodes if node.target is not operator.getitem]
    if foreign := [target for target in operators if getattr(target, "namespace", None) != "aten"]:
        raise Untraceable(f"it calls {foreign[0].__name__}, which is not an ATen operator")
    if all(target.is_view or target is torch.ops.aten.dropout.default for target in operators):
        raise Untraceable("it computes nothing")
    products = sum(bool(_PRODUCT.fullmatch(target.overloadpacket.__name__)) for target in operators)
    if limited and (products > _MAX_PRODUCTS or sum(not target.is_view for target in operators) > _MAX_OPERATORS):
        raise Untraceable("it is too large for one kernel, unless `modules` names it")
    if any(spec.dtype not in DTYPES.values() or 0 in spec.shape for spec in specs):
        raise Untraceable("it has an empty tensor, or one of a type that a problem cannot declare")
    if len({spec.device for spec in specs}) > 1:
        raise Untraceable("its tensors are on several devices")


def _operands(module: nn.Module, signature: Signature) -> list[Operand]:
    """The call's tensors, named after the parameters of `forward`, and then the module's weights."""
    found: list[tuple[str, TensorSpec, int | str]] = []
    (_, (_, *positional), (_, *named)), parameters = signature, inspect.signature(module.forward).parameters
    names = [*parameters, *["x"] * len(positional)]
    for name, item in (*zip(names, positional, strict=False), *named):
        try:
            rebuild(item, lambda spec, name=name: found.append((name, spec, len(found))))  # type: ignore[misc]
        except Exception:
            raise Untraceable(f"its argument {name} is neither a tensor nor a constant") from None
    found += [(path, spec_of(weight), path) for path, weight in _weights(module).items()]
    taken: set[str] = set()
    return [Operand(_fresh(name, taken), spec, origin) for name, spec, origin in found]


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers()) | _tensor_attributes(module)


def _tensor_attributes(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, Tensor)
    }


def _is_assertion(node: fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def _fresh(wanted: str, taken: set[str]) -> str:
    """An identifier that is not yet taken."""
    stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_") or "x"
    if stem[0].isdigit():
        stem = f"layer_{stem}"
    name, number = stem, 1
    while name in taken or name in ("torch", "aten", "float", "run") or keyword.iskeyword(name):
        name = f"{stem}_{(number := number + 1)}"
    taken.add(name)
    return name


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback for an operator that fails on fake tensors, which here is an ordinary outcome."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


class _Printer:
    """Writes a graph as a function, with a line for each operator."""

    def __init__(self, graph: fx.GraphModule, inputs: dict[fx.Node, Operand]) -> None:
        self._graph = graph
        self._names = {node: operand.name for node, operand in inputs.items()}
        self._parameters = list(self._names.values())
        self._device = next(iter(inputs.values())).spec.device

    def source(self) -> str:
        lines, taken = [], set(self._parameters)
        for node in self._graph.graph.nodes:
            if node.op == "output":
                lines.append(f"return {', '.join(map(self._value, node.args[0]))}")
            elif node.op != "placeholder" and not _is_assertion(node) and not _is_unused_item(node):
                expression = self._expression(node)
                self._names[node] = _fresh(re.sub(r"_\d+$", "", node.name), taken)
                lines.append(f"{self._names[node]} = {expression}")
        body = "".join(f"    {line}\n" for line in lines)
        return f"import torch\n\naten = torch.ops.aten\n\n\ndef run({', '.join(self._parameters)}):\n{body}"

    def _expression(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            literal = getattr(self._graph, str(node.target))
            if not isinstance(literal, Tensor) or literal.numel() > _MAX_LITERAL:
                raise Untraceable("it builds a large tensor from Python's values")
            values, device = self._value(literal.tolist()), self._value(literal.device)
            return f"torch.tensor({values}, dtype={literal.dtype}, device={device})"
        arguments = [*map(self._value, node.args), *(f"{key}={self._value(x)}" for key, x in node.kwargs.items())]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        return f"{str(node.target).removesuffix('.default')}({', '.join(arguments)})"

    def _value(self, value: object) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, torch.device):
            return f"{self._parameters[0]}.device" if value.type == self._device.type else repr(value.type)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return repr(value)


def _is_unused_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and not node.users
