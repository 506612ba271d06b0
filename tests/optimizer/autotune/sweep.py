"""Runs the tiles that the search may try, on the emulator or the GPU, and compiles them.

    python -m tests.optimizer.autotune.sweep --together 2 --arch sm_90a

There are hundreds for each kernel and case, at a compilation each. So it takes a few, among which every setting of
every `--together` knobs occurs.
"""

import argparse
import itertools
import random

import torch

from tests.emulator import EMULATOR, HOPPER_EMULATOR
from warpsmith import jit
from warpsmith.jit import nvrtc
from warpsmith.jit.devices import standing_in
from warpsmith.judge.accuracy import AccuracyCheck
from warpsmith.optimizer.autotune.cases import Attention, DecodeAttention, LatentAttention, Linear, Moe, base
from warpsmith.optimizer.autotune.discover import CaseDiscovery
from warpsmith.optimizer.autotune.problem import with_config

# Rows long enough for every depth, and sizes that no tile divides.
PLAIN = [
    Linear(rows=(40, 21), width=3112, tokens=(1, 35)),
    Moe(experts=3, top_k=2, hidden=1048, inner=96, tokens=(1, 20)),
    DecodeAttention(heads=6, kv_heads=2, width=64, keys=1100),
]
MORE = [
    Linear(rows=(40, 21), width=2304, format=("IQ4_XS", "Q8_0"), norm=True, tokens=(1, 9)),
    Moe(experts=4, top_k=2, hidden=544, inner=1056, format="IQ4_NL", norm=True, tokens=(1, 7)),
    Moe(experts=6, top_k=2, hidden=1056, inner=352, shared=704, format="Q4_0", shared_format="Q8_0"),
    Moe(experts=2, top_k=2, hidden=72, inner=1560, tokens=(1, 40)),
    DecodeAttention(heads=12, kv_heads=1, width=128, keys=900, tokens=2),
    Attention(heads=6, kv_heads=2, width=64, tokens=150, keys=21),
    Attention(heads=2, kv_heads=2, width=128, tokens=70, keys=200, paged=True),
    Attention(heads=4, kv_heads=1, width=64, tokens=(1, 40), keys=700, kv_cache="fp8"),
    DecodeAttention(heads=2, kv_heads=1, width=512, keys=420),
    LatentAttention(heads=16, keys=420),
    Linear(rows=264, width=544, tokens=200),  # by the GEMM
    Moe(experts=4, top_k=4, hidden=160, inner=96, format="Q4_0", tokens=270),
]


def targets_of(cases, device):
    discovery = CaseDiscovery(str(device))
    discovery.add(cases)
    return list(discovery.targets().values())


def candidates(target, together):
    """Greedily, those with the most combinations of `together` settings that no earlier one had."""
    knobs = target.choices[0].knobs
    entries = (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))
    left = [(entry, set(itertools.combinations(entry.items(), together))) for entry in entries if target.admits(entry)]
    random.Random(0).shuffle(left)
    while left:
        entry, covered = max(left, key=lambda candidate: len(candidate[1]))
        yield entry
        left = [(other, combinations - covered) for other, combinations in left if combinations - covered]


def fault(problem, run, device, seed=0):
    """What the judge would say against a solution's `run`, if anything."""
    for workload in problem.workloads:
        expected = problem.reference(workload, device)(*problem.draw(workload, device, seed))
        for got, true in zip(run(*problem.draw(workload, device, seed)), expected, strict=True):
            assert (got.shape, got.dtype) == (true.shape, true.dtype)
            if wrong := AccuracyCheck.fitted([true], workload.tolerance).check(got, true)[1]:
                return f"{workload.uuid}: {wrong}"
    return None


def sweep(target, device, together):
    """Each candidate, and its fault."""
    problem = target.problem
    for entry in candidates(target, together):
        yield entry, fault(problem, with_config(problem.kernel, problem.key, entry, {}), device)


def main():
    emulators = {"default": EMULATOR, "hopper": HOPPER_EMULATOR}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--together", type=int, default=1)
    parser.add_argument("--arch", help="also compile each for this")
    parser.add_argument("--emulator", choices=emulators, default="default")
    parser.add_argument("--only", default="", help="part of a problem's name")
    options, device = parser.parse_args(), jit.resolve_device()
    gpu, faults, base._MAX_STEPS = jit.gpu_for(device) or emulators[options.emulator], 0, 1
    with standing_in(gpu, device), torch.no_grad():
        for target in targets_of(PLAIN + MORE, device):
            for entry, wrong in sweep(target, device, options.together) if options.only in target.name else ():
                for variant in gpu._kernels if options.arch else ():
                    nvrtc.cubin(variant, options.arch)
                gpu._kernels.clear()
                print(target.name, entry, wrong or "right", flush=True)
                faults += bool(wrong)
    raise SystemExit(f"{faults} are wrong" if faults else 0)


if __name__ == "__main__":
    main()
