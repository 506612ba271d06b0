"""`warpsmith optimize --init`: a plan that runs as it is written."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge import load_problem, read_solution
from warpsmith.judge.problem import code
from warpsmith.judge.problem.documents import read_text
from warpsmith.optimizer.target import is_problem, suits

_TEMPLATES = Path(__file__).with_name("templates")

# Makes a KernelBench problem of a file that has only `run` and `get_inputs`.
_MODEL = """

import torch


class Model(torch.nn.Module):
    def forward(self, {parameters}):
        return run({parameters})
"""
_NO_SETTINGS = "\n\ndef get_init_inputs():\n    return []\n"


def write_plan(path: Path, reference: Path | None = None, kernel: Path | None = None) -> list[Path]:
    """Returns the files written. It writes all or none, and replaces nothing."""
    if kernel and not reference:
        raise ArgumentError("--kernel needs --reference, which says what the kernel should compute")
    folder, pattern, device = path.parent / "problems", "problems/*", None
    files: dict[Path, str] = {}
    if reference:
        name = re.sub(r"[^\w-]", "_", (kernel or reference).stem, flags=re.ASCII).strip("_") or "problem"
        pattern = f"problems/{name}.py"
        files[folder / f"{name}.py"] = _problem_source(reference)
    elif not any(map(is_problem, folder.glob("*"))):
        examples = sorted(_TEMPLATES.glob("example.*"))
        files = {folder / example.name.removesuffix(".txt"): read_text(example) for example in examples}
    if kernel:
        solution = read_solution(kernel)
        suffix = (
            ".json" if kernel.is_dir() else {".cc": ".cpp", ".cxx": ".cpp"}.get(kernel.suffix, kernel.suffix.lower())
        )
        if suffix in (".json", ".c"):
            files[folder / f"{name}.baseline.json"] = solution.to_json()
        else:
            files[folder / f"{name}.baseline{suffix}"] = solution.files[solution.entry_file]
        if len(devices := [device for device in ("cpu", "cuda") if suits(solution, device)]) == 1:
            device = devices[0]
    files = {path: plan_text(pattern, device)} | files
    write_all(files)
    return list(files)


def plan_text(problems: str, device: str | None, more_settings: str = "") -> str:
    setting = f"device: {device}" if device else "# device: cuda"
    plan = Template(read_text(_TEMPLATES / "plan.md"))
    return plan.substitute(problems=json.dumps(problems), device=setting.ljust(19), more_settings=more_settings)


def _problem_source(reference: Path) -> str:
    source = read_text(reference)
    try:
        defined = code.defined_names(source)
    except SyntaxError as error:
        raise FileError(f"{reference}, line {error.lineno}: not valid Python: {error.msg}") from None
    if "get_inputs" not in defined or not defined & {"run", "Model"}:
        raise FileError(
            f"{reference} should define get_inputs(), which returns a list of new inputs, "
            "and either run(*inputs) or a KernelBench Model"
        )
    if "Model" not in defined:
        found = re.search(r"^def run\(\s*(\w+(?:, \w+)*)\s*\)", source, re.MULTILINE)
        source = source.rstrip("\n") + "\n" + _MODEL.format(parameters=found[1] if found else "*inputs")
    if "get_init_inputs" not in defined:
        source += _NO_SETTINGS
    with tempfile.TemporaryDirectory() as scratch:
        (copy := Path(scratch, "reference.py")).write_text(source, encoding="utf-8")
        try:
            load_problem(copy)
        except FileError as error:
            raise FileError(str(error).replace(str(copy), str(reference))) from None
    return source


def write_all(files: Mapping[Path, str | bytes]) -> None:
    if taken := next(filter(os.path.lexists, files), None):
        raise FileError(f"{taken} exists; move it, or name a plan in another folder")
    written = []
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            written.append(path)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        for path in filter(Path.exists, written):
            path.unlink()
        raise FileError(f"{error.filename or path} cannot be written: {error.strerror}") from None
