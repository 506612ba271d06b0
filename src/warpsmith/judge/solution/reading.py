"""Reading a `Solution` from a solution.json or from one source file. Nothing is run."""

import ast
import os
import re
from pathlib import Path, PurePosixPath

from warpsmith.errors import FileError
from warpsmith.judge.problem import GpuModeProblem, KernelBenchProblem, Problem, code
from warpsmith.judge.problem.documents import Document, read_document, read_text
from warpsmith.judge.solution.schema import PLAIN_BINDING, PYTHON_LANGUAGES, UNIT_SUFFIXES, Solution, SourceFile, Spec

_PYTHON_ENTRIES = ("ModelNew", "run", "Model", "custom_kernel")
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh")
_TORCH_HEADER = re.compile(r'^\s*#\s*include\s*[<"](torch|ATen)/', re.MULTILINE)
_LITERAL_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL)


def read_solution(path: str | os.PathLike[str]) -> Solution:
    """A solution.json or its folder, or one .py, .cu or .cpp file."""
    path = Path(path)
    if path.is_dir():
        path /= "solution.json"
    if path.suffix.lower() != ".json":
        return solution_from_source(path, read_text(path))
    document = read_document(path)
    _read_source_files(document)
    solution = document.parse(Solution)
    _check_sources(solution, document)
    _check_spec(solution, document)
    return solution


def solution_from_source(path: str | os.PathLike[str], content: str) -> Solution:
    """A solution of one file, whose name gives its kind and whose text gives its language and calling style."""
    path = Path(path)
    suffix = path.suffix.lower()
    # The name reaches `import` and a compiler's command line, so it keeps to what both accept.
    name = re.sub(r"[^\w-]", "_", path.stem, flags=re.ASCII)[:100] + suffix
    if suffix == ".py":
        spec = _python_spec(name, content, path)
    elif suffix in UNIT_SUFFIXES:
        uncommented = without_comments(content)
        plain = not _TORCH_HEADER.search(uncommented)
        spec = Spec(
            languages=("cuda_cpp" if suffix == ".cu" else "cpp",),
            entry_point=f"{name}::run",
            destination_passing_style=plain or bool(re.search(r"\bvoid\s+run\s*\(", uncommented)),
            binding=PLAIN_BINDING if plain else "torch",
        )
    else:
        raise FileError(f"{path} should be a solution.json, or a .py, .cu or .cpp file")
    title = path.stem.encode(errors="replace").decode()
    return Solution(name=title, spec=spec, sources=(SourceFile(path=name, content=content),))


def without_comments(cpp: str) -> str:
    return _LITERAL_OR_COMMENT.sub(lambda found: found[1] or " ", cpp)


def reference_solution(problem: Problem) -> Solution:
    entry = {KernelBenchProblem: "Model", GpuModeProblem: "ref_kernel"}.get(type(problem), "run")
    spec = Spec(languages=("pytorch",), entry_point=f"reference.py::{entry}", destination_passing_style=False)
    sources = (SourceFile(path="reference.py", content=problem.source),)
    return Solution(name="reference", definition=problem.name, spec=spec, sources=sources)


def _python_spec(name: str, content: str, path: Path) -> Spec:
    try:
        statements, defined = code.parse(content, name).body, code.defined_names(content)
    except SyntaxError:  # the build reports it, as it would a compiler's error
        statements, defined = [], {"run"}
    entry = next((entry for entry in _PYTHON_ENTRIES if entry in defined), None)
    if entry is None:
        raise FileError(f"{path} should define a function named run or custom_kernel, or a class named ModelNew")
    imported = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in statements if isinstance(node, ast.ImportFrom)]
    languages = tuple(
        language
        for language, module in PYTHON_LANGUAGES.items()
        if language != "pytorch" and any(f"{used}.".startswith(f"{module}.") for used in imported)
    )
    return Spec(languages=languages or ("pytorch",), entry_point=f"{name}::{entry}", destination_passing_style=False)


def _read_source_files(document: Document) -> None:
    """Fill in each source that has a path but no content from the file beside solution.json."""
    sources = document.value.get("sources") if isinstance(document.value, dict) else None
    folder = document.path.parent.resolve()
    for index, source in enumerate(sources if isinstance(sources, list) else ()):
        if isinstance(source, dict) and isinstance(source.get("path"), str) and "content" not in source:
            name = source["path"].replace("\\", "/").replace("\0", "")
            file = Path(os.path.realpath(folder / name))
            if not file.is_relative_to(folder) or not os.path.isfile(file):  # noqa: PTH113 (never raises)
                raise document.error(("sources", index, "content"), f"is missing, and {folder} has no file {name!r}")
            source["content"] = read_text(file)


def _check_sources(solution: Solution, document: Document) -> None:
    paths = [source.path for source in solution.sources]
    folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
    for index, path in enumerate(paths):
        if path in paths[:index] or path in folders:
            raise document.error(("sources", index, "path"), f"is {path!r}, which another source or its folder has")
    if solution.entry_file not in paths:
        raise document.error(("spec", "entry_point"), f"names {solution.entry_file!r}, which is not among the sources")


def _check_spec(solution: Solution, document: Document) -> None:
    spec = solution.spec
    if len({language in PYTHON_LANGUAGES for language in spec.languages}) > 1:
        raise document.error(("spec", "languages"), "should not mix Python and C++")
    suffixes = (".py",) if solution.is_python else (*UNIT_SUFFIXES, *_HEADER_SUFFIXES)
    if not solution.entry_file.endswith(suffixes):
        complaint = f"names {solution.entry_file!r}; in {spec.languages[0]} it should end in {' or '.join(suffixes)}"
        raise document.error(("spec", "entry_point"), complaint)
    if not solution.is_python and spec.binding == PLAIN_BINDING and not spec.destination_passing_style:
        raise document.error(("spec", "destination_passing_style"), f"should be true with the {PLAIN_BINDING} binding")
