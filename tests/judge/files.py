"""Small problems and solutions, written to disk as a user would."""

import json
import re
from pathlib import Path

import torch

CPU = torch.device("cpu")

_PAGE = Path(__file__).parents[2] / "docs/reference/judge-formats.md"
# The tests start from the examples in the documentation, which keeps those true.
(DEFINITION, WORKLOAD, MODEL, RUN, MODEL_NEW, CPP, CUDA, SOLUTION) = re.findall(
    r"^```\w+\n(.*?)^```", _PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_problem(folder, workload=None, **definition):
    """The documented problem, with some of its fields replaced."""
    write(folder / "definition.json", json.dumps(json.loads(DEFINITION) | definition, indent=2))
    write(folder / "workload.jsonl", json.dumps(json.loads(WORKLOAD) | (workload or {})) + "\n")
    return folder


def write_solution(folder, sources=None, **spec):
    solution = json.loads(SOLUTION)
    solution["spec"] |= spec
    if sources is not None:
        solution["sources"] = [{"path": path, "content": content} for path, content in sources.items()]
    return write(folder / "solution.json", json.dumps(solution, indent=2))


def draw(problem, seed=0):
    return problem.draw(problem.workloads[0], CPU, seed)


def expect(problem, inputs):
    return problem.reference(problem.workloads[0], CPU)(*inputs)
