"""The reference under `torch.compile`, as a kernel whose knobs are Inductor's options."""

from warpsmith.judge.problem import KernelBenchProblem, Problem
from warpsmith.judge.solution import Solution, reference_solution

_OPTIONS = ("max_autotune", "aggressive_fusion")
_GPU_OPTIONS = ("coordinate_descent_tuning",)

_COMPILER = """

import torch

{knobs}

torch._dynamo.config.recompile_limit = 1024  # each workload is compiled for its own shapes
_compile = torch.compile(dynamic=False, options={{{options}}})
"""
_FUNCTION = "run = _compile(run)\n"
_MODULE = "Model.forward = _compile(Model.forward)\n"


def compiled_reference(problem: Problem, device: str) -> Solution:
    options = _OPTIONS if device == "cpu" else _OPTIONS + _GPU_OPTIONS
    compiler = _COMPILER.format(
        knobs="\n".join(f"{option.upper()} = 0  # knob: 0, 1" for option in options),
        options=", ".join(f'"{option}": bool({option.upper()})' for option in options),
    )
    source = (
        problem.source.rstrip() + "\n" + compiler + (_MODULE if isinstance(problem, KernelBenchProblem) else _FUNCTION)
    )
    return reference_solution(problem).with_entry_source(source).model_copy(update={"name": "torch.compile"})
