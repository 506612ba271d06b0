"""A kernel's parameters, as `signature.cuh` records them, and Python's arguments laid out to match."""

import ctypes
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

from torch import Tensor

from warpsmith.errors import ArgumentError


class Later(int):
    """In a prepared launch, a pointer that each call gives: the tensor at this index of the call's."""


Argument: TypeAlias = Tensor | int | float | tuple["Argument", ...] | None

HEADER = Path(__file__).with_name("signature.cuh")
_MARKER = b"<ws parameters>\0"

_SCALARS: dict[str, tuple[str, tuple[type, ...]]] = {
    "P": ("a tensor or None", (Tensor, type(None), Later)),
    "?": ("a bool", (bool,)),
    "i": ("an int that fits int32", (int,)),
    "I": ("an int that fits uint32", (int,)),
    "q": ("an int that fits int64", (int,)),
    "Q": ("an int that fits uint64", (int,)),
    "f": ("a float", (float, int)),
}


class Fields(tuple[int, ...]):
    """A struct argument, flattened once for many launches. It holds addresses, and keeps no tensor alive."""

    extents: list[range]

    @classmethod
    def of(cls, *arguments: Argument) -> "Fields":
        fields = cls(cast(list[int], _flatten(arguments)))
        fields.extents = list(extents_of(arguments))
        return fields


def extents_of(arguments: Iterable[Argument]) -> Iterator[range]:
    """The addresses that a launch with these arguments may touch."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            storage = argument.untyped_storage()
            yield range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        elif isinstance(argument, tuple):
            yield from argument.extents if isinstance(argument, Fields) else extents_of(argument)


class Parameter(NamedTuple):
    """A scalar, by its code in the `struct` module, or "S" for a struct of 64-bit `fields`."""

    code: str
    fields: int

    @property
    def layout(self) -> str:
        return f"{self.fields}q" if self.code == "S" else self.code

    @property
    def expectation(self) -> str:
        return f"a tuple of {self.fields} tensors and ints" if self.code == "S" else _SCALARS[self.code][0]

    def accepts(self, argument: Argument) -> bool:
        if not isinstance(argument, tuple if self.code == "S" else _SCALARS[self.code][1]):
            return False
        try:
            struct.pack(self.layout, *_flatten([argument]))
        except (struct.error, OverflowError):
            return False
        return True


def read_parameters(binary: bytes) -> tuple[Parameter, ...]:
    start = binary.index(_MARKER) + len(_MARKER)
    parameters: list[Parameter] = []
    while True:
        code, fields = struct.unpack_from("ii", binary, start + 8 * len(parameters))
        if not code:
            return tuple(parameters)
        parameters.append(Parameter(chr(code), fields))


class ArgumentBlock:
    """The memory from which a launch copies its arguments. `address` is the `void**` that drivers take."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter]) -> None:
        self._kernel = kernel
        self._parameters = parameters
        layout, offsets = "", []
        for parameter in parameters:
            layout += parameter.layout
            offsets.append(struct.calcsize(layout) - struct.calcsize(parameter.layout))
        self._pack_into = struct.Struct(layout).pack_into
        self.words = (ctypes.c_uint64 * (struct.calcsize(layout) // 8 + 1))()
        base = ctypes.addressof(self.words)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
        self._checked = False
        self.address = ctypes.addressof(self._pointers)

    def write(self, arguments: Sequence[Argument]) -> None:
        """The first call checks every argument's type; later ones only that the values fit."""
        if not self._checked:
            self.check(arguments)
            self._checked = True
        try:
            self._pack_into(self.words, 0, *_flatten(arguments))
        except (struct.error, OverflowError):
            self.check(arguments)
            raise

    def prepare(self, arguments: Sequence[Argument]) -> tuple["ArgumentBlock", list[tuple[int, int]]]:
        """A block of its own that holds these arguments, and for each that is `Later`, its word there and its index."""
        block = ArgumentBlock(self._kernel, self._parameters)
        block.write(arguments)
        codes = "".join("q" * entry.fields if entry.code == "S" else entry.code for entry in self._parameters)
        later = [(place, value) for place, value in enumerate(_flatten(arguments)) if isinstance(value, Later)]
        return block, [(struct.calcsize(codes[: place + 1]) // 8 - 1, int(index)) for place, index in later]

    def check(self, arguments: Sequence[Argument]) -> None:
        if len(arguments) != len(self._parameters):
            raise ArgumentError(
                f"the kernel {self._kernel} takes {len(self._parameters)} arguments, not {len(arguments)}"
            )
        for index, (parameter, argument) in enumerate(zip(self._parameters, arguments, strict=True)):
            if not parameter.accepts(argument):
                raise ArgumentError(
                    f"argument {index} of the kernel {self._kernel} is {_describe(argument)}; "
                    f"it should be {parameter.expectation}"
                )


def _flatten(arguments: Iterable[Argument]) -> list[object]:
    values: list[object] = []
    for argument in arguments:
        kind = type(argument)  # exact types first, since `isinstance(_, Tensor)` is slow to say no
        if kind is Fields:
            values += argument  # type: ignore[arg-type]
        elif kind is Tensor:
            values.append(argument.data_ptr())  # type: ignore[union-attr]
        elif kind is int or kind is float:
            values.append(argument)
        elif argument is None:
            values.append(0)
        elif kind is tuple or isinstance(argument, tuple):
            values += _flatten(argument)  # type: ignore[arg-type]
        else:
            values.append(argument.data_ptr() if isinstance(argument, Tensor) else argument)
    return values


def _describe(argument: Argument) -> str:
    if isinstance(argument, tuple):
        return f"({', '.join(map(_describe, argument))})"
    return "a tensor" if isinstance(argument, Tensor) else repr(argument)
