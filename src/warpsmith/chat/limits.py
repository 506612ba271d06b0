"""How large a conversation may be, and what its template may spend on it. See docs/reference/chat-templates.md."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping, MappingView, Sized
from itertools import chain
from typing import Any

from warpsmith.checkpoint.tokenizer.base import MAX_CHARACTERS_PER_TOKEN
from warpsmith.errors import ArgumentError, PromptTooLongError

MAX_MESSAGES = 10_000
MAX_TOOLS = 2_000
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
TOOL_NAME = r'^[^\s<>"\\]+$'  # the chat formats write a name between quotes or tags
MAX_VALUES = 500_000
MAX_DEPTH = 64
MAX_CHARACTERS = 2**23
TEMPLATE_SECONDS = 10.0
TEMPLATE_BYTES = 2**27

_ALWAYS_RENDERED, _GIVEN_PER_TOKEN = 2**21, 8  # characters
_SCALARS = frozenset((str, int, float, bool, type(None)))
_STEPS_PER_CLOCK_READ = 32
_GARBAGE_BYTES = 2**18


class OverBudgetError(ArgumentError):
    """A template has passed its limit of time or memory. The message says what it did."""


def check_counts(messages: Sized, tools: object) -> None:
    for name, given, limit in (("messages", messages, MAX_MESSAGES), ("tools", tools, MAX_TOOLS)):
        if isinstance(given, Sized) and len(given) > limit:
            raise ArgumentError(f"{name} has {len(given)} entries, but should have at most {limit}", name)


def check_nesting(name: str, value: object) -> int:
    """Refuses a value that is too deep or too large. Returns how many characters its strings have."""
    characters = 0
    for depth, (count, level) in enumerate(_levels(value)):
        if depth > MAX_DEPTH:
            raise ArgumentError(f"{name} is nested over {MAX_DEPTH} deep, but should be at most that", name)
        if count > MAX_VALUES:
            raise ArgumentError(f"{name} has over {MAX_VALUES} values, but should have at most that many", name)
        characters += _characters(level)
    return characters


def check_given(characters: int, context: int | None) -> None:
    """Refuses a huge conversation before it is rendered. The limit is loose, since templates drop old reasoning."""
    if context is not None and characters > max(_ALWAYS_RENDERED, _GIVEN_PER_TOKEN * context):
        raise PromptTooLongError(f"{characters} characters", context)


def _characters(values: list[Any]) -> int:
    return sum(len(value) for value in values if isinstance(value, str))


def _levels(value: object) -> Iterator[tuple[int, list[Any]]]:
    """The values at each depth, after the count of all so far. Past MAX_VALUES they are only counted."""
    count, level = 1, [value]
    while level:
        yield count, level
        holders: list[Collection[Any]] = []
        for item in level:
            if type(item) in _SCALARS:
                continue
            if isinstance(item, Mapping):
                holders += (item.keys(), item.values())
            elif isinstance(item, list | tuple | set | MappingView):
                holders.append(item)  # type: ignore[arg-type]
        count += sum(map(len, holders))
        if count > MAX_VALUES:
            yield count, []
            return
        level = list(chain.from_iterable(holders))


class Budget:
    """The time and memory that one rendering may take. It counts CPU time, so a busy machine refuses no more."""

    def __init__(self, context: int | None) -> None:
        fits = context is not None and context * MAX_CHARACTERS_PER_TOKEN < MAX_CHARACTERS
        self._context = context if fits else None
        self._longest = self._context * MAX_CHARACTERS_PER_TOKEN if self._context else MAX_CHARACTERS
        self._deadline = time.thread_time() + TEMPLATE_SECONDS
        self._steps = 0
        self._made: dict[int, object] = {}
        self._bytes = self._bytes_in_use = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_CLOCK_READ == 0 and time.thread_time() > self._deadline:
            raise OverBudgetError(f"took over {TEMPLATE_SECONDS:g} seconds")

    def expect(self, characters: int) -> None:
        """Refuses a string of that length, before it is made, if no prompt could hold it."""
        if characters > self._longest:
            raise PromptTooLongError(f"over {self._longest} characters", self._context)

    def weigh(self, value: object, indent: int = 0) -> int:
        """About the least length of a value in print. Parts that it shares count each time."""
        if isinstance(value, str):
            return len(value)
        size = 0
        for depth, (count, level) in enumerate(_levels(value)):
            if count > MAX_VALUES or depth > 2 * MAX_DEPTH:
                raise OverBudgetError("made a list or mapping that is too large or too deep")
            size += _characters(level) + len(level) * (1 + depth * indent // 2)
        return size

    def keep(self, value: Any) -> Any:
        """Counts a value that the template made, for as long as anything else refers to it."""
        self.step()
        if id(value) not in self._made:
            self._made[id(value)] = value
            self._bytes += _bytes(value)
            if self._bytes > min(2 * self._bytes_in_use, TEMPLATE_BYTES) + _GARBAGE_BYTES:
                self._collect()
        return value

    def _collect(self) -> None:
        made = self._made
        for key in reversed(list(made)):  # a holder is younger than what it holds
            if sys.getrefcount(made[key]) <= 2:  # ours, and the argument
                del made[key]
        self._bytes = self._bytes_in_use = sum(map(_bytes, made.values()))
        if self._bytes > TEMPLATE_BYTES:
            raise OverBudgetError(f"took over {TEMPLATE_BYTES >> 20} MiB of memory")


def _bytes(value: object) -> int:
    return sys.getsizeof(value) + 100  # with its entry in the budget
