"""From a definition's axes and one workload's values to the size of everything."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from warpsmith.errors import ArgumentError
from warpsmith.judge.problem.base import Size
from warpsmith.judge.problem.documents import Document
from warpsmith.judge.problem.expressions import ExpressionError, evaluate, names_in, violated
from warpsmith.judge.problem.schema import ConstantAxis, Definition, ExpressionAxis, VariableAxis

Shape = tuple[int, ...]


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
        """Those of the "inputs" or the "outputs"."""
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
        """Each after those that it uses."""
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
