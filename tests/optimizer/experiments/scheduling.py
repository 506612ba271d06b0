"""The planner against one worker that takes the problems in turn, at equal attempts.

    python -m tests.optimizer.experiments.scheduling FOLDER --attempts 220

Both use the search worker on the shipped problems, so this measures scheduling and says nothing of agents. The real
judge times each setting once, and once more if it is ever a winner. All runs share those verdicts, which are kept in
FOLDER: that saves most of the time, and two runs that choose the same setting tie.
"""

import argparse
import json
import pickle
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from tests.optimizer.rig import ScriptedPool
from warpsmith.optimizer.job import Job
from warpsmith.optimizer.local import LocalPool
from warpsmith.optimizer.planner import Planner

PROBLEMS = Path(__file__).parents[3] / "problems"
TIE = 1.02


class InTurn(Planner):
    def rank(self, problems, worker):
        return sorted(problems, key=lambda problem: self.states[problem].attempts)

    def hints(self, problem, names):
        return ()


def run(folder, planner, seed, attempts, judge):
    asked = Counter()

    def recall(request):
        key = f"{request.problem.name} {json.dumps(request.proposal.defines, sort_keys=True)}"
        asked[key] += 1
        return judge(f"{key} {asked[key]}", request)

    folder = folder / f"{planner.__name__}-{attempts}-{seed}"
    folder.mkdir(exist_ok=True)
    settings = {"problems": f"{PROBLEMS}/*", "device": "cpu", "budget": {"attempts": attempts}, "seed": seed}
    (folder / "PLAN.md").write_text(f"---\n{json.dumps(settings)}\n---\n")
    job = Job(folder / "PLAN.md", folder, make_pool=lambda plan, report: ScriptedPool(recall), make_planner=planner)
    return [problem["best"]["speedup"] if problem["best"] else 1.0 for problem in job.run()["problems"]]


def compare(folder, attempts, seeds, workloads):
    folder.mkdir(exist_ok=True)
    file = folder / f"verdicts-{workloads}.pickle"
    verdicts = pickle.loads(file.read_bytes()) if file.exists() else {}

    def judge(key, request):
        if key not in verdicts:
            problem = replace(request.problem, workloads=request.problem.workloads[:workloads])
            verdicts[key] = pool.evaluate(replace(request, problem=problem))
            file.write_bytes(pickle.dumps(verdicts))
        return verdicts[key]

    with closing(LocalPool("cpu", print)) as pool:
        pool.open()
        for seed in seeds:
            planned, in_turn = (run(folder, planner, seed, attempts, judge) for planner in (Planner, InTurn))
            ratios = [ours / theirs for ours, theirs in zip(planned, in_turn, strict=True)]
            wins, losses = sum(ratio > TIE for ratio in ratios), sum(ratio < 1 / TIE for ratio in ratios)
            print(
                f"seed {seed}: planner {geometric_mean(planned):.3f}×, in turn {geometric_mean(in_turn):.3f}×, "
                f"ratio {geometric_mean(ratios):.3f}; {wins} wins, {len(ratios) - wins - losses} ties, "
                f"{losses} losses; {len(verdicts)} verdicts so far",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--attempts", type=int, default=220)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workloads", type=int, help="judge only the first so many of each problem")
    compare(**vars(parser.parse_args()))
