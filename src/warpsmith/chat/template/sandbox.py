"""Jinja as transformers sets it up, with every loop, call and new string passing through `operations`."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn, cast

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from warpsmith.chat.limits import Budget
from warpsmith.chat.template import operations
from warpsmith.chat.template.operations import BUDGET, concatenated
from warpsmith.checkpoint.tokenizer.markup import markup, plain

# These make nothing, and templates use them on the whole conversation inside their loops.
_PICKING_FILTERS = frozenset(("attr", "count", "d", "default", "first", "items", "last", "length", "random"))
_LAZY_FILTERS = frozenset(("map", "reject", "rejectattr", "select", "selectattr", "unique"))
_DICT_ATTRIBUTES = frozenset(dir(dict))


def compile_template(source: str) -> jinja2.Template:
    sandbox = _Sandbox()
    tree = _Instrumenter(sandbox).visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


def render_template(template: jinja2.Template, variables: Mapping[str, Any], context: int | None) -> str:
    """Renders under a budget. The result is `Marked` with what the template wrote itself."""
    token = BUDGET.set(Budget(context))
    try:
        return template.render(variables)
    finally:
        BUDGET.reset(token)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    __getattribute__ = object.__getattribute__  # the sandbox reads its values straight from the dict
    __repr__ = object.__repr__  # Jinja's own shows all that it holds, which the budget cannot weigh

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        self._values = dict(*pairs, **values)

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __getitem__(self, name: str) -> Any:
        return self._values[name]


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))
    concat = staticmethod(concatenated)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols], optimized=False
        )
        self.filters = {name: _bounded(name, function) for name, function in self.filters.items()}
        self.filters |= {"tojson": operations.to_json, "join": self._join, "string": operations.printed}
        self.globals |= {"raise_exception": _raise, "strftime_now": _now, "namespace": _Namespace}
        del self.globals["lipsum"]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return operations.binary(operator, self.binop_table[operator], left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        BUDGET.get().step()
        if isinstance(function, Macro):
            return context.call(function, *arguments, **options)
        result = super().call(context, function, *arguments, **options)
        return operations.gathered(result) if function is dict or function is _Namespace else result

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reads an attribute, with two shortcuts for templates that scan the whole conversation for each message."""
        if type(obj) is _Namespace and attribute in obj._values:
            return obj._values[attribute]
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., Any] | None:
        """Jinja asks this of every attribute that a template reads. Here all of a string's methods are wrapped."""
        text = getattr(value, "__self__", None) if callable(value) else None
        if not isinstance(text, str) or not self.is_safe_attribute(text, name := value.__name__, value):
            return None
        if name == "join" and isinstance(value, BuiltinMethodType):
            return lambda parts: concatenated(operations.steps(parts), text)
        safe_format = super().wrap_str_format

        def method(subject: str, /, *arguments: Any, **options: Any) -> object:
            bound = getattr(plain(subject) if "format" in name else subject, name)
            return (safe_format(bound) or bound)(*arguments, **options)

        return lambda *arguments, **options: operations.named(name, method, text, *arguments, **options)

    def _join(self, value: Any, d: object = "", attribute: str | int | None = None) -> str:
        parts = value if attribute is None else map(make_attrgetter(self, attribute), value)
        return concatenated(operations.steps(parts), operations.printed(d))


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name in _PICKING_FILTERS:
        return function
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own argument comes before the subject

    @functools.wraps(function)
    def bounded(*arguments: Any, **options: Any) -> object:
        bound, subject, rest = functools.partial(function, *arguments[:first]), arguments[first], arguments[first + 1 :]
        if name in _LAZY_FILTERS:
            return bound(operations.steps(subject or ()), *rest, **options)
        if name == "list" and not isinstance(subject, str):
            return BUDGET.get().keep(bound(subject))
        return operations.named(name, bound, subject, *rest, **options)

    return bounded


class _Instrumenter(NodeTransformer):
    """Makes the template's strings markup, and reroutes the syntax for which the sandbox has no hook."""

    def __init__(self, sandbox: _Sandbox) -> None:
        self._sandbox = sandbox
        self._literals = 0

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return self._literal(node.value) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return self._literal(node.data)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [self._through(operations.printed, self.visit(child)) for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return self._through(concatenated, nodes.List([self.visit(child) for child in node.nodes]))

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through(operations.steps, cast(nodes.Expr, node.iter))
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        self.generic_visit(node)
        if not isinstance(where := node.arg, nodes.Slice):
            return node
        bounds = (bound or nodes.Const(None) for bound in (where.start, where.stop, where.step))
        return self._through(operations.part_of, node.node, *bounds)

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Expr:
        is_fixed = all(isinstance(item, nodes.Const) for item in node.items)
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        return node if is_fixed or is_target else self._through(operations.gathered, node)

    visit_Dict = visit_Tuple = visit_List

    def _literal(self, text: str) -> nodes.Expr:
        self._literals += 1
        setattr(self._sandbox, name := f"literal_{self._literals}", markup(text))
        return nodes.EnvironmentAttribute(name)

    def _through(self, function: Callable[..., Any], subject: nodes.Expr, *arguments: nodes.Expr) -> nodes.Expr:
        self._sandbox.filters[name := f" {function.__name__}"] = function  # no template can spell the space
        return nodes.Filter(subject, name, list(arguments), [], None, None, lineno=subject.lineno or 1)


def _now(format: str) -> str:
    BUDGET.get().expect(len(format))
    return datetime.now().strftime(format)


def _raise(message: object) -> NoReturn:
    raise jinja2.TemplateError(operations.printed(message)[:1000])
