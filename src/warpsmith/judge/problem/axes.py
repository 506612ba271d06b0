"""The axes of an SOL-ExecBench problem, and the arithmetic that gives its shapes.

Expressions are interpreted node by node and never executed. Every step is exact and bounded.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from typing import Any

from warpsmith.errors import ArgumentError
from warpsmith.judge.problem.base import Size
from warpsmith.judge.problem.code import parse
from warpsmith.judge.problem.documents import Document
from warpsmith.judge.problem.schema import ConstantAxis, Definition, ExpressionAxis, VariableAxis

_MAX_LENGTH = 500
_MAX_BITS = 128

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_COMPARISONS: dict[type[ast.AST], Callable[[Fraction, Fraction], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

Shape = tuple[int, ...]


class ExpressionError(ValueError):
    """An invalid expression. The message continues a sentence whose subject is the expression."""


def names_in(expression: str) -> set[str]:
    return {node.id for node in ast.walk(_tree(expression)) if isinstance(node, ast.Name)}


def evaluate(expression: str, axes: Mapping[str, int]) -> int:
    """The size that an expression gives."""
    value = _value(_tree(expression), axes)
    if value.denominator != 1 or value < 0:
        raise ExpressionError(f"comes to {value}; a size should be a whole number, 0 or more")
    return int(value)


def violated(constraint: str, axes: Mapping[str, int]) -> bool:
    """Whether a comparison of axes is false. Constraints are free text, so any other kind is ignored."""
    try:
        tree = _tree(constraint)
        if not isinstance(tree, ast.Compare) or any(type(op) not in _COMPARISONS for op in tree.ops):
            return False
        values = [_value(side, axes) for side in (tree.left, *tree.comparators)]
    except ExpressionError:
        return False
    return not all(_COMPARISONS[type(op)](*values[index : index + 2]) for index, op in enumerate(tree.ops))


def _tree(expression: str) -> ast.expr:
    if len(expression) > _MAX_LENGTH:
        raise ExpressionError(f"is longer than {_MAX_LENGTH} characters")
    try:
        body = parse(expression.strip(), "expression").body
    except SyntaxError:
        body = []
    match body:
        case [ast.Expr(value=tree)]:
            return tree
    raise ExpressionError(f"is {expression!r}, which is not arithmetic")


def _value(node: ast.expr, axes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if type(number) is not bool and number < 2**_MAX_BITS:
            return Fraction(str(number))
        case ast.Name(id=name) if name in axes:
            return Fraction(axes[name])
        case ast.Name(id=name):
            raise ExpressionError(f"uses {name!r}, which is not an axis")
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return Fraction(_OPERATORS[type(op)](_value(operand, axes)))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply(op, _value(left, axes), _value(right, axes))
    raise ExpressionError("should have only numbers, axes, parentheses and + - * / // % **")


def _apply(op: ast.operator, left: Fraction, right: Fraction) -> Fraction:
    if isinstance(op, ast.Pow) and abs(right) > _MAX_BITS:
        raise ExpressionError("is too large")
    try:
        result = Fraction(_OPERATORS[type(op)](left, right))
    except ZeroDivisionError:
        raise ExpressionError("divides by zero") from None
    except (OverflowError, TypeError):
        raise ExpressionError("has a power that is too large or not real") from None
    if max(result.numerator.bit_length(), result.denominator.bit_length()) > _MAX_BITS:
        raise ExpressionError("is too large")
    return result


class Axes:
    def __init__(self, definition: Definition, document: Document) -> None:
        self._definition, self._document = definition, document
        self._expressions = {
            name: axis.expression for name, axis in definition.axes.items() if isinstance(axis, ExpressionAxis)
        }
        self._order = self._order_expressions()

    def overrides(self, sizes: Mapping[str, Size]) -> dict[str, int]:
        """The user's sizes, checked."""
        free = [name for name in self._definition.axes if name not in self._expressions]
        checked = {}
        for name, size in sizes.items():
            if name not in free:
                raise ArgumentError(f"size {name!r} cannot be set; {self._definition.name} has {', '.join(free)}")
            if type(size) is not int or not 0 <= size < 2**63:
                raise ArgumentError(f"size {name} is {size!r}; it should be a whole number, 0 or more")
            checked[name] = size
        return checked

    def resolve(self, given: Mapping[str, int], workload: Document) -> dict[str, int]:
        axes = self._definition.axes
        values = {name: axis.value for name, axis in axes.items() if isinstance(axis, ConstantAxis)} | dict(given)
        for name, axis in axes.items():
            if isinstance(axis, VariableAxis) and name not in values:
                raise workload.error(("axes", name), "is missing")
        for name in self._order:
            values[name] = self._evaluate(self._expressions[name], values, "axes", name, "expression")
        for constraint in self._definition.constraints or ():
            if violated(constraint, values):
                raise workload.error(("axes",), f"is {dict(given)}, which breaks the constraint {constraint!r}")
        return values

    def shapes(self, side: str, values: Mapping[str, int]) -> dict[str, Shape | None]:
        """The shape of each tensor on one `side`, which is "inputs" or "outputs"."""
        shapes: dict[str, Shape | None] = {}
        for name, spec in getattr(self._definition, side).items():
            sizes = enumerate(spec.shape or ())
            shape = tuple(self._evaluate(size, values, side, name, "shape", index) for index, size in sizes)
            shapes[name] = None if spec.shape is None else shape
        return shapes

    def _evaluate(self, expression: str, values: Mapping[str, int], *location: str | int) -> int:
        if expression in values:  # an axis may have a name that Python would not accept, such as "in"
            return values[expression]
        try:
            return evaluate(expression, values)
        except ExpressionError as error:
            known = ", ".join(f"{name}={value}" for name, value in values.items())
            raise self._document.error(location, f"{error} (with {known or 'no axes'})") from None

    def _order_expressions(self) -> list[str]:
        """The expression axes in topological order."""
        uses = {}
        for name, expression in self._expressions.items():
            try:
                uses[name] = sorted(names_in(expression) & self._expressions.keys())
            except ExpressionError as error:
                raise self._document.error(("axes", name, "expression"), str(error)) from None
        try:
            return list(TopologicalSorter(uses).static_order())
        except CycleError as error:
            cycle = error.args[1]
            location = ("axes", cycle[0], "expression")
            raise self._document.error(location, f"depends on itself: {' -> '.join(cycle)}") from None
