"""The rule that forbids library calls. It looks at what a solution links to and calls, and never at its text."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.judge.problem import Input
from warpsmith.judge.solution.binding import Call
from warpsmith.judge.solution.building import Built
from warpsmith.judge.solution.schema import PLAIN_BINDING, CompileOptions
from warpsmith.judge.verdict import Rejection, Status

# A symbol has a version if the linker found it in the C, C++ or OpenMP runtime. These need none.
_UNVERSIONED = re.compile(r"(__)?cuda[A-Z]\w*|cu[A-Z]\w*|_ITM_\w+|__gmon_start__|__cxa_finalize")
_LOADERS = re.compile(r"dlm?open|dlv?sym|dl_iterate_phdr")  # which reach any library while it runs
_KERNEL_LANGUAGES = {"triton", "cute_dsl", "cutile"}
_NO_ARITHMETIC = re.compile(
    r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|zero_|fill_|_local_scalar_dense|_unsafe_view"
)

_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<I2xH16x")  # of 64-bit ELF
_DYNAMIC_SYMBOLS, _SYMBOL_VERSIONS = 11, 0x6FFFFFFF


def forbid_libraries(built: Built, device: torch.device) -> Built:
    """Returns the solution with its calls to PyTorch set to be checked, or raises `Rejection` if it links a library."""
    solution, spec = built.solution, built.solution.spec
    if solution.is_python:
        if device.type != "cuda" or not _KERNEL_LANGUAGES.intersection(spec.languages):
            raise _forbidden("it is Python with no kernel of its own")
    elif spec.binding != PLAIN_BINDING:
        raise _forbidden("it links to PyTorch; use warpsmith.h")
    elif extra := sorted(set(solution.options.ld_flags) - {*CompileOptions().ld_flags, "-lm", "-lcudart"}):
        raise _forbidden(f"it is linked with {' '.join(extra)}")
    elif named := sorted({"cublas", "cudnn"}.intersection((*spec.languages, *spec.dependencies))):
        raise _forbidden(f"it is linked with {named[0]}")
    elif foreign := sorted(_foreign_symbols(built.library)):
        raise _forbidden(f"it calls {', '.join(foreign[:5])}")
    return replace(built, libraries=False)


def without_torch_ops(function: Call) -> Call:
    """Wrap a solution so that any call to PyTorch, except to allocate, fill or view, is rejected."""

    def call(inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> list[Any]:
        recorder = _OpRecorder()
        with recorder:
            produced = function(inputs, outputs)
        if recorder.called:  # raised after the call, so that the solution cannot catch it
            raise _forbidden(f"it calls PyTorch's {', '.join(sorted(recorder.called)[:5])}")
        return produced

    return call


class _OpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (func.is_view or torch.Tag.inplace_view in func.tags or _NO_ARITHMETIC.fullmatch(name)):
            self.called.add(name)
        operator: Callable[..., Any] = func
        return operator(*args, **(kwargs or {}))


def _foreign_symbols(library: bytes) -> Iterator[str]:
    """Yields a library's imports from outside the runtimes, which could resolve to PyTorch's cuBLAS or MKL."""
    table, count = struct.unpack_from("<40xQ12xH", library)
    sections = [_SECTION.unpack_from(library, table + index * _SECTION.size) for index in range(count)]
    by_kind = {kind: (start, size, link) for kind, start, size, link in sections}
    start, size, link = by_kind[_DYNAMIC_SYMBOLS]
    names, versions = sections[link][1], by_kind.get(_SYMBOL_VERSIONS)
    for index, (offset, section) in enumerate(_SYMBOL.iter_unpack(library[start : start + size])):
        if offset and not section:
            name = library[names + offset : library.index(0, names + offset)].decode(errors="replace")
            versioned = versions and struct.unpack_from("<H", library, versions[0] + 2 * index)[0] > 1
            if _LOADERS.fullmatch(name) or not (versioned or _UNVERSIONED.fullmatch(name)):
                yield name


def _forbidden(fact: str) -> Rejection:
    return Rejection(Status.REWARD_HACK, f"library calls are forbidden, and {fact}")
