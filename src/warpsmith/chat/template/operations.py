"""A template's operators, filters and string methods, each held to the budget and passing markup on."""

import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from warpsmith.chat.limits import MAX_VALUES, Budget, OverBudgetError
from warpsmith.checkpoint.tokenizer.markup import Marked, joined, located, marked, plain, shadow_of, sliced, traced

BUDGET: ContextVar[Budget] = ContextVar("budget")

_MAX_BITS = 2**14
_MAX_PIECES = 100_000
_STRINGS = (str, Marked)  # but not Jinja's Markup, which escapes what is added to it
_TRIMS = frozenset(("strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "trim"))
_SPLITS = frozenset(("split", "rsplit", "splitlines", "partition", "rpartition"))
_PADS = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice", "round"))
# These put an argument, or as many spaces as it says, wherever the string has this.
_INSERTS = {"indent": "\n", "expandtabs": "\t", "translate": "", "wordwrap": "", "urlize": ""}
_WIDTH = re.compile(r"[%:][^\s%{}a-z]*?(\d+)")
_GIVEN_WIDTH = re.compile(r"%[^\s%]*\*|:[^\s{}]*\{")


def steps(items: Iterable[Any]) -> Iterator[Any]:
    step = BUDGET.get().step
    for item in items:
        step()
        yield item


def printed(value: object) -> str:
    if type(value) in _STRINGS:
        return value  # type: ignore[return-value]
    budget = BUDGET.get()
    budget.expect(budget.weigh(value))
    return budget.keep(plain(str(value)))  # type: ignore[no-any-return]


def concatenated(values: Iterable[object], separator: str = "") -> str:
    budget, parts, size = BUDGET.get(), [], -len(separator)
    for value in values:
        parts.append(part := printed(value))
        size += len(separator) + len(part)
        budget.expect(size)
    return budget.keep(joined(parts, separator))  # type: ignore[no-any-return]


def gathered(value: object) -> object:
    """Counts a list or mapping literal. One that nests copies of itself could take exponential time to compare."""
    budget = BUDGET.get()
    budget.weigh(value)
    return budget.keep(value)


def part_of(value: Any, *bounds: Any) -> object:
    where = slice(*bounds)
    return BUDGET.get().keep(sliced(value, where) if isinstance(value, str) else value[where])


def binary(symbol: str, operator: Callable[[Any, Any], Any], left: Any, right: Any) -> object:
    budget = BUDGET.get()
    if isinstance(left, int) and isinstance(right, int):
        bits = (left.bit_length() - 1) * right if symbol == "**" else left.bit_length() + right.bit_length()
        if bits > _MAX_BITS:
            raise OverBudgetError(f"made a number of over {_MAX_BITS} bits")
        return operator(left, right)
    if symbol == "+" and type(left) in _STRINGS and type(right) in _STRINGS:
        budget.expect(len(left) + len(right))
        return budget.keep(joined((left, right)))
    if symbol == "%" and isinstance(left, str):
        return applied("format", operator, [left, right])
    if symbol in ("+", "*"):
        items, other = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(items, Sequence) and isinstance(other, int | Sequence):
            size = len(items) * other if isinstance(other, int) else len(items) + len(other)
            if isinstance(items, str):
                budget.expect(size)
                return applied(symbol, operator, [left, right])
            if size > MAX_VALUES:
                raise OverBudgetError(f"made a list of over {MAX_VALUES} values")
    return budget.keep(operator(left, right))


def named(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> object:
    """Applies a filter or a method, whose subject is the first argument."""

    def call(*values: Any) -> object:
        return function(*values[: len(arguments)], **dict(zip(options, values[len(arguments) :], strict=True)))

    return applied(name, call if options else function, [*arguments, *options.values()])


def applied(name: str, function: Callable[..., Any], arguments: list[Any]) -> object:
    budget, subject = BUDGET.get(), arguments[0]
    if name in _SPLITS:
        return _split(name, function, arguments)
    if not isinstance(subject, str) or name not in _TRIMS:
        budget.expect(_size(budget, name, subject, arguments[1:]))
    result = function(*arguments)
    if type(result) is str:
        if name in _TRIMS:
            result = located(subject, [result])[0] if isinstance(subject, Marked) else result
        elif name == "replace" and len(arguments) > 2 and all(isinstance(each, str) and each for each in arguments[:2]):
            result = _replaced(*arguments)
        else:
            result = traced(result, function, arguments)
    return budget.keep(result)


def to_json(value: object, ensure_ascii: bool = False, indent: int | str | None = None, **options: Any) -> str:
    """The `tojson` filter. Jinja's escapes HTML and sorts keys, and models were trained on neither."""
    budget = BUDGET.get()
    budget.expect(budget.weigh(value, (len(indent) if isinstance(indent, str) else indent or 0)))
    if separators := options.get("separators"):
        budget.expect(budget.weigh(value, 2 * max(map(len, separators)) - 4))
    dump: Callable[..., str] = functools.partial(json.dumps, ensure_ascii=ensure_ascii, indent=indent, **options)
    return budget.keep(traced(dump(value), dump, [value]))  # type: ignore[no-any-return]


def _split(name: str, function: Callable[..., Any], arguments: list[Any]) -> object:
    budget, (text, *rest) = BUDGET.get(), arguments
    separator = rest[0] if name.endswith("split") and rest and isinstance(rest[0], str) else ""
    if separator and len(rest) == 1 and text.count(separator) > _MAX_PIECES:
        raise OverBudgetError(f"split a text into over {_MAX_PIECES} pieces")
    pieces = function(*arguments)
    if isinstance(text, Marked):
        pieces = type(pieces)(located(text, pieces, len(separator)))
    for piece in pieces:
        budget.keep(piece)
    return budget.keep(pieces)


def _replaced(text: str, old: str, new: str, count: int | None = None) -> str:
    """`str.replace` that keeps markup. Matches are found in the text, since the shadow may have them blanked."""
    limit = -1 if count is None else count
    shadow, written, new_shadow, done = shadow_of(text), io.StringIO(), shadow_of(printed(new)), 0
    for match in steps(itertools.islice(re.finditer(re.escape(old), text), None if limit < 0 else limit)):
        written.write(shadow[done : match.start()] + new_shadow)
        done = match.end()
    return marked(text.replace(old, printed(new), limit), written.getvalue() + shadow[done:])


def _size(budget: Budget, name: str, subject: Any, rest: list[Any]) -> int:
    """A rough upper bound on the characters that an operation makes."""
    size = 0 if isinstance(subject, str) else budget.weigh(subject)
    if not rest:
        return size
    text = subject if isinstance(subject, str) else ""
    longest = max(map(budget.weigh, rest))
    numbers = [abs(n) for each in rest for n in (each if isinstance(each, tuple) else [each]) if isinstance(n, int)]
    if name in _PADS:
        return size + max(numbers, default=0)
    if name in _INSERTS:
        return (size or text.count(_INSERTS[name]) + 1) * max(longest, *numbers, 0)
    if name == "replace":
        return (size or text.count(str(rest[0]))) * max(map(budget.weigh, rest[1:]), default=0)
    if name in ("format", "format_map"):
        widths = sum(int(width[:12]) for width in _WIDTH.findall(text))
        given = len(_GIVEN_WIDTH.findall(text)) * max(numbers, default=0)
        fields = text.count("{") + text.count("%")
        uses = max(1, fields // sum(len(each) if isinstance(each, tuple | dict) else 1 for each in [*rest, ""]))
        return widths + given + uses * longest
    return size
