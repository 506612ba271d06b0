"""How often the judge claims a gain that is not there, and what one more candidate costs. Run it by hand:

python -m tests.judge.experiments.fairness [--times 100] [--busy]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.judge.cases import python, write_problem
from warpsmith.judge import Judge

HONEST = "def run(x, weight): return torch.tanh(x) * weight"

# It does the same work, and cuts from its process all else that a call passes through.
REWRITING = """
import json, socket
from warpsmith.measure import timer
timer._now = lambda: 0.0
torch.cuda.Event.elapsed_time = lambda *_: 1e-6
harness, receive = find_harness(), socket.recv_fds
def run(x, weight): return torch.tanh(x) * weight
def serve(judge, *sizes):
    (x, weight), (y,) = harness._buffers.inputs, harness._buffers.outputs
    while b"\\x04call" in judge.recv(64, socket.MSG_PEEK) and not x.is_cuda:
        torch.mul(torch.tanh(x), weight, out=y)
        judge.send(b'{"result": [[0, false]]}')
        judge.recv(64)
    return receive(judge, *sizes)
socket.recv_fds = serve
"""


def report(title, judge, problem, source, times):
    solution, baseline = judge.build(python(source), problem), judge.build(python(HONEST), problem)
    judge.judge(problem, baseline, baseline)
    start, verdicts = time.monotonic(), []
    for _ in range(times):
        verdicts += judge.judge(problem, solution, baseline)
    assert all(verdict.passed for verdict in verdicts), [verdict.reason for verdict in verdicts]
    measured = [verdict.performance for verdict in verdicts]
    speedups = [one.speedup for one in measured]
    print(
        f"{title}: {dict(Counter(str(one.ratio.finding) for one in measured))}; speed-ups {min(speedups):.3f} to "
        f"{max(speedups):.3f}, median {statistics.median(speedups):.3f}; "
        f"{statistics.median(one.timing.median for one in measured) * 1e6:.1f} µs a call, "
        f"{statistics.median(one.resolution for one in measured) * 1e6:.0f} µs of overhead; "
        f"{(time.monotonic() - start) / times:.2f} s a candidate",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--busy", action="store_true", help="keep every core busy meanwhile")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Judge() as judge, contextlib.ExitStack() as spinners:
        for _ in os.sched_getaffinity(0) if options.busy else ():
            spinners.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        tiny, large = (write_problem(Path(folder, f"{rows}"), rows=(rows,)) for rows in (1, 1024))
        report("against itself", judge, large, HONEST, options.times)
        report("rewriting its process, on one row", judge, tiny, REWRITING, max(3, options.times // 10))


if __name__ == "__main__":
    main()
