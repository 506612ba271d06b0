"""The fields of SOL-ExecBench's solution.json, with one more language and one more binding."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from warpsmith.errors import ArgumentError
from warpsmith.judge.problem import code
from warpsmith.judge.problem.documents import Schema
from warpsmith.judge.problem.schema import Text

# The Python languages, each with the module that it needs.
PYTHON_LANGUAGES = {
    "pytorch": "torch",
    "triton": "triton",
    "cute_dsl": "cutlass",
    "cutile": "cuda.tile",
    "cudnn_frontend": "cudnn",
}
CUDA_LANGUAGES = ("cuda_cpp", "cublas", "cudnn", "cutlass")
LANGUAGES = (*PYTHON_LANGUAGES, *CUDA_LANGUAGES, "cpp")
UNIT_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
PLAIN_BINDING: Literal["warpsmith_v1"] = "warpsmith_v1"

_OLDER_NAMES = {"python": "pytorch", "cuda": "cuda_cpp"}
_MAX_NAME_BYTES, _MAX_PATH_BYTES, _MAX_SOURCES = 255, 1024, 1024

Defines = Mapping[str, int | float | str]


def _language(name: str) -> str:
    name = _OLDER_NAMES.get(name.lower(), name.lower())
    if name not in LANGUAGES:
        raise ValueError(f"it should be one of {', '.join(LANGUAGES)}")
    return name


def _inside(written: str) -> str:
    path = PurePosixPath(written.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or re.match(r"[A-Za-z]:", str(path)):
        raise ValueError("it should be a relative path that stays inside the solution's folder")
    too_long = len(str(path).encode()) > _MAX_PATH_BYTES or any(len(p.encode()) > _MAX_NAME_BYTES for p in path.parts)
    if too_long or re.search(r'["\x00-\x1f]', written):
        raise ValueError("it should be a name that a file can have")
    return str(path)


def _entry_point(written: str) -> str:
    file, separator, function = written.partition("::")
    if not separator or not function.isidentifier():
        raise ValueError("it should be FILE::FUNCTION, such as kernel.py::run")
    return f"{_inside(file)}::{function}"


def _flag(written: str) -> str:
    if "\0" in written:
        raise ValueError("it should not hold a null character")
    return written


_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Flags = tuple[Annotated[str, AfterValidator(_flag)], ...]


class SourceFile(Schema):
    path: Annotated[str, AfterValidator(_inside)]
    content: Annotated[str, AfterValidator(lambda text: text.removeprefix("\ufeff"))]


class CompileOptions(Schema):
    cflags: _Flags = ()
    cuda_cflags: _Flags = ("-O3", "--use_fast_math")
    ld_flags: _Flags = ("-lcuda",)


class Spec(Schema):
    languages: Annotated[tuple[Annotated[str, AfterValidator(_language)], ...], _ONE_OR_MANY] = Field(
        min_length=1, validation_alias=AliasChoices("languages", "language")
    )
    target_hardware: Annotated[tuple[str, ...], _ONE_OR_MANY] = ("LOCAL",)
    entry_point: Annotated[str, AfterValidator(_entry_point)]
    dependencies: tuple[str, ...] = ()
    destination_passing_style: bool = True
    binding: Literal["torch", "warpsmith_v1"] | None = None
    compile_options: CompileOptions | None = None


class Solution(Schema):
    name: Text
    definition: str = "unknown"
    author: str = "unknown"
    description: str | None = None
    spec: Spec
    sources: tuple[SourceFile, ...] = Field(min_length=1, max_length=_MAX_SOURCES)

    @property
    def entry_file(self) -> str:
        return self.spec.entry_point.partition("::")[0]

    @property
    def entry_function(self) -> str:
        return self.spec.entry_point.partition("::")[2]

    @property
    def files(self) -> dict[str, str]:
        return {source.path: source.content for source in self.sources}

    @property
    def is_python(self) -> bool:
        return self.spec.languages[0] in PYTHON_LANGUAGES

    @property
    def options(self) -> CompileOptions:
        """The compile options. An empty `compile_options` turns fast math on, but a missing one does not."""
        return self.spec.compile_options or CompileOptions(cuda_cflags=())

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True) + "\n"

    def with_entry_source(self, content: str) -> Self:
        return self.with_files(self.files | {self.entry_file: content})

    def with_files(self, files: Mapping[str, str]) -> Self:
        sources = tuple(SourceFile(path=path, content=text) for path, text in files.items())
        return self.model_copy(update={"sources": sources})

    def with_defines(self, defines: Defines) -> Self:
        """The solution with its knobs turned: macros in C++, and the entry file's module-level values in Python."""
        if not defines:
            return self
        for name, value in defines.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not str(value).isprintable():
                raise ArgumentError(f"a define is {name!r}={value!r}; it should be an identifier and one line of text")
        if self.is_python:
            source = self.files[self.entry_file]
            if unknown := sorted(defines.keys() - code.assignments(source).keys()):
                raise ArgumentError(f"{self.entry_file} has no module-level {', '.join(unknown)} to set")
            return self.with_entry_source(code.override(source, defines))
        macros = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
        replaced = tuple(f"-D{name}=" for name in defines)
        escaped = [macro.replace(",", r"\,") for macro in macros]  # nvcc reads a bare comma as the start of another
        flags = {
            field: (*(flag for flag in getattr(self.options, field) if not flag.startswith(replaced)), *added)
            for field, added in (("cflags", macros), ("cuda_cflags", escaped))
        }
        spec = self.spec.model_copy(update={"compile_options": self.options.model_copy(update=flags)})
        return self.model_copy(update={"spec": spec})


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
