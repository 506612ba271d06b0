"""Arithmetic over axes. Expressions are walked, never executed, and every step is exact and bounded."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from warpsmith.judge.problem.code import parse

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


class ExpressionError(ValueError):
    """The message continues a sentence whose subject is the expression."""


def names_in(expression: str) -> set[str]:
    return {node.id for node in ast.walk(_tree(expression)) if isinstance(node, ast.Name)}


def evaluate(expression: str, axes: Mapping[str, int]) -> int:
    """The size that an expression gives."""
    value = _value(_tree(expression), axes)
    if value.denominator != 1 or value < 0:
        raise ExpressionError(f"comes to {value}; a size should be a whole number, 0 or more")
    return int(value)


def violated(constraint: str, axes: Mapping[str, int]) -> bool:
    """Whether a comparison of axes is false. Constraints are free text, and any other kind is let through."""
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
