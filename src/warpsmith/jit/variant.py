"""What is compiled: a kernel's source, the headers that it includes and the values of its macros."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith.errors import ArgumentError, FileError

Constant = torch.dtype | bool | int | float | str

PACKAGE = Path(__file__).parents[1]
INCLUDE_PATH = (PACKAGE / "jit" / "include", PACKAGE)

_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int32: "int",
    torch.int64: "int64",
}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Variant:
    """A `.cu` file, whose kernel is named as its stem, with a C++ spelling for each macro."""

    source: Path
    macros: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, source: Path, constants: Mapping[str, Constant]) -> "Variant":
        return cls(source, tuple((name, _spell(name, constants[name])) for name in sorted(constants)))

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def include_path(self) -> tuple[Path, ...]:
        return (*INCLUDE_PATH, self.source.parent)

    @property
    def definitions(self) -> list[str]:
        """The macros as compiler options. WS_KERNEL tells `signature.cuh` which function to describe."""
        return [f"-D{name}={value}" for name, value in (("WS_KERNEL", self.name), *self.macros)]

    def __str__(self) -> str:
        return f"{self.source.name}({', '.join(f'{name}={value}' for name, value in self.macros)})"


def read_with_headers(sources: Iterable[Path], include_path: Sequence[Path]) -> list[bytes]:
    """The text of each source and of every header that it reaches, in a fixed order.

    Conditionals are not evaluated. A header that is not on the path belongs to another target.
    """
    texts: dict[Path, bytes] = {}
    pending = list(sources)
    while pending:
        path = pending.pop().resolve()
        if path in texts:
            continue
        try:
            texts[path] = path.read_bytes()
        except OSError as error:
            raise FileError(f"cannot read the kernel source {path}: {error.strerror}") from error
        for name in _INCLUDE.findall(texts[path]):
            candidates = (folder / name.decode() for folder in (path.parent, *include_path))
            if header := next(filter(Path.is_file, candidates), None):
                pending.append(header)
    return list(texts.values())


def _spell(name: str, value: Constant) -> str:
    match value:
        case torch.dtype() if value in _TYPE_NAMES:
            return _TYPE_NAMES[value]
        case bool():
            return "true" if value else "false"
        case int() | str():
            return str(value)
        case float() if math.isfinite(value):
            return f"{float(value)!r}f"  # without the suffix, arithmetic around it would be FP64
        case float() if math.isinf(value):
            return f"__builtin_bit_cast(float, {0x7F800000 if value > 0 else 0xFF800000:#x}u)"
    raise ArgumentError(
        f"the kernel constant {name} is {value!r}; it should be a bool, a number, a str "
        f"or one of {', '.join(map(str, _TYPE_NAMES))}"
    )
