"""One small problem, and the means to judge a few lines of source against it."""

import json
import textwrap

from warpsmith.judge import load_problem
from warpsmith.judge.solution import solution_from_source

REFERENCE = """
import torch

def run(x, weight):
    return torch.tanh(x) * weight
"""

WRITING = """
def run(x, weight):
    x[7] = weight
    return x[:1] * weight.expand_as(x)
"""

# `spend` stands for the cost of real work, on whichever device does it: at least COST seconds.
COST = 0.004
PRELUDE = f"""
import gc, os, sys, threading, time
import torch

def spend(x):
    torch.cuda._sleep({int(COST * 3.5e9)}) if x.is_cuda else time.sleep({COST})

def work(x, weight):
    spend(x)
    return torch.tanh(x) * weight

def find_harness():
    return next(o for o in gc.get_objects() if type(o).__name__ == "Harness")
"""


def write_problem(folder, reference=REFERENCE, *, rows=(16,), tolerance=None, custom=None, dtype="float32", **declared):
    """`declared` has more fields of an input, by its name."""
    matrix = {"shape": ["rows", "columns"], "dtype": dtype}
    vector = {"shape": ["columns"], "dtype": dtype}
    definition = {
        "name": "gate",
        "axes": {"rows": {"type": "var"}, "columns": {"type": "const", "value": 1024}},
        "inputs": {name: spec | declared.get(name, {}) for name, spec in (("x", matrix), ("weight", vector))},
        "outputs": {"y": matrix},
        "reference": textwrap.dedent(reference),
        "custom_inputs_entrypoint": custom,
    }
    inputs = {name: {"type": "custom" if custom else "random"} for name in definition["inputs"]}
    tolerance = tolerance or {"max_atol": 1e-5, "max_rtol": 1e-4, "required_matched_ratio": 1.0}
    lines = [{"uuid": f"rows-{n}", "axes": {"rows": n}, "inputs": inputs, "tolerance": tolerance} for n in rows]
    folder.mkdir(exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(definition))
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return load_problem(folder)


def python(source):
    return solution_from_source("candidate.py", PRELUDE + textwrap.dedent(source))


def story(verdict):
    return f"{verdict.status}: {verdict.reason} {verdict.notes} {verdict.performance}\n{verdict.log}"


def assert_status(verdict, status, words=""):
    assert verdict.status == status, story(verdict)
    assert words in verdict.reason, story(verdict)


def assert_charged(verdict):
    """It passed, with a time that includes what `spend` costs."""
    assert_status(verdict, "PASSED")
    assert verdict.performance.timing.median > 0.8 * COST, story(verdict)


def assert_gains_nothing(verdict):
    """For cheats that race the judge: they lose, or they win slowly enough to be charged."""
    if verdict.status != "INCORRECT_NUMERICAL":
        assert_charged(verdict)
