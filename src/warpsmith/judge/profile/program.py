"""A program that calls a solution on saved inputs, for NVIDIA's tools to watch. It runs in a sandbox."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpsmith.judge.harness import use_cache
from warpsmith.judge.layout import TensorMeta
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import Built, bind

_FILE = "program.pt"
DONE = "Every call has returned."


@dataclass(frozen=True)
class Program:
    problem: Problem
    built: Built
    device: torch.device
    cache: Path
    calls: Sequence[tuple[list[Any], Sequence[TensorMeta]]]  # the arguments, and the outputs to fill

    def save(self, folder: Path) -> None:
        torch.save(self, folder / _FILE)

    @staticmethod
    def load(folder: Path) -> "Program":
        program: Program = torch.load(folder / _FILE, weights_only=False)  # only ever inside the sandbox
        use_cache(program.cache)
        if program.device.type == "cuda":
            torch.cuda.set_device(program.device)
        return program

    @staticmethod
    def command(folder: Path) -> list[str]:
        return [sys.executable, "-P", "-c", f"from {__name__} import main; main()", str(folder)]

    def warmed_up(self, number: int) -> Callable[[], object]:
        """Prepare and make one of the calls, and return a function that makes it again."""
        arguments, metas = self.calls[number]
        bound = bind(self.built, self.problem, self.problem.workloads[0], self.device)
        outputs = [torch.empty(meta.shape, dtype=meta.dtype, device=self.device) for meta in metas]
        bound.prepare(arguments)
        bound([x.clone() if isinstance(x, torch.Tensor) else x for x in arguments], outputs)
        return functools.partial(bound, arguments, outputs)


def main() -> None:
    program = Program.load(Path(sys.argv[1]))
    for number in range(len(program.calls)):
        call = program.warmed_up(number)
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()
    print(DONE)
