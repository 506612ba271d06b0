"""The languages that workers write in, each with its guide and example."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from warpsmith.judge.solution import Solution
from warpsmith.optimizer.task import Task

GUIDES = Path(__file__).with_name("guides")
EXAMPLE_PROBLEM = GUIDES / "rms_norm"


@dataclass(frozen=True)
class Language:
    key: str  # in a plan
    title: str
    judged_as: str  # in a solution.json
    suffix: str
    module: str | None = None

    @property
    def guide(self) -> str:
        return (GUIDES / f"{self.key}.md").read_text(encoding="utf-8")

    @property
    def example(self) -> Path:
        return EXAMPLE_PROBLEM / f"example_{self.key}{self.suffix}"

    @property
    def installed(self) -> bool:
        return self.module is None or importlib.util.find_spec(self.module) is not None

    def runs_on(self, device: str) -> bool:
        return (self.key == "cpp") == (device == "cpu")


LANGUAGES = {
    language.key: language
    for language in (
        Language("cuda", "CUDA C++", "cuda_cpp", ".cu"),
        Language("cute", "CuTe DSL", "cute_dsl", ".py", "cutlass"),
        Language("triton", "Triton", "triton", ".py", "triton"),
        Language("cpp", "C++", "cpp", ".cpp"),
    )
}


def language_for(task: Task) -> Language:
    return LANGUAGES[task.language or ("cpp" if task.device == "cpu" else "cuda")]


def language_of(solution: Solution) -> Language | None:
    """A solution's language, or None if it only calls a library."""
    return next((language for language in LANGUAGES.values() if language.judged_as in solution.spec.languages), None)
