"""Times every setting of the shipped C++ kernels' knobs, for replay.py. It takes about ten minutes of one core.

    python -m tests.optimizer.experiments.timings TABLE.json [PROBLEM ...]

Each problem's first workload runs on one thread, by that thread's own clock, with the settings taking turns. `SERIAL`
is left out, since it only chooses the number of threads. Problems that are already in the table are skipped.
"""

import itertools
import json
import math
import sys
import time
from pathlib import Path

import torch

from warpsmith import measure
from warpsmith.judge import load_problem, read_solution
from warpsmith.judge.solution import bind, build
from warpsmith.optimizer.knobs import knobs_of, overridable

PROBLEMS = Path(__file__).parents[3] / "problems"
CPU = torch.device("cpu")
SAMPLES, SAMPLE_SECONDS = 24, 0.002


def seconds(call, repeats):
    start = time.thread_time()
    for _ in range(repeats):
        call()
    return (time.thread_time() - start) / repeats


def time_problem(folder):
    problem, solution = load_problem(folder), overridable(read_solution(folder / "start.cpp"))
    knobs = [knob for knob in knobs_of(solution) if knob.name != "SERIAL"]
    workload = problem.workloads[0]
    inputs, reference = problem.draw(workload, CPU, seed=0), problem.reference(workload, CPU)
    outputs = [torch.empty_like(like) for like in reference(*inputs)]
    calls = {"reference": lambda: reference(*inputs)}
    for values in itertools.product(*(knob.values for knob in knobs)):
        built = build(solution, problem, CPU, defines=dict(zip((knob.name for knob in knobs), values, strict=True)))
        kernel = bind(built, problem, workload, CPU)
        calls[" ".join(map(str, values))] = lambda kernel=kernel: kernel(inputs, outputs)
    repeats = {name: math.ceil(SAMPLE_SECONDS / seconds(call, 2)) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    for _ in range(SAMPLES):
        for name, call in calls.items():
            samples[name].append(round(1e6 * seconds(call, repeats[name]), 1))
    limit = measure.speed_of_light(measure.count_work(reference, inputs), CPU)
    return {
        "knobs": {knob.name: {"default": knob.default, "values": knob.values} for knob in knobs},
        "limit": round(1e6 * limit.seconds, 2),
        "unit": str(max(limit.times, key=limit.times.get)),
        "microseconds": samples,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    path, names = Path(sys.argv[1]), sys.argv[2:]
    table = json.loads(path.read_text()) if path.exists() else {}
    for name in names or sorted(start.parent.name for start in PROBLEMS.glob("*/start.cpp")):
        if name not in table:
            table[name] = time_problem(PROBLEMS / name)
            path.write_text(json.dumps(table, separators=(",", ":")) + "\n")
