"""A job on a local Ray cluster of logical GPUs, with judges and the job itself killed along the way.

Ray queries cloud metadata addresses, so this runs only where there is no network. As root:

    unshare --net --pid --fork --mount-proc --kill-child sh -c 'ip link set lo up &&
        exec python -m tests.optimizer.experiments.cluster FOLDER'

There Ray allows only one node. The kernels run on the CPU, and 27 judges take about 12 GB of memory. With
--scripted, each actor invents its verdicts and all else is real: that takes far less memory and time.
"""

import argparse
import importlib
import json
import os
import random
import secrets
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6390"
SPARE_BYTES = 3 << 30

PROBLEM = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 3 + 1


def get_inputs():
    return [torch.randn({size})]


def get_init_inputs():
    return []
"""
KERNEL = """#include "warpsmith.h"
#define LANES 4  // knob: 4, 8
void run(ws::Tensor x, ws::Tensor y) {
  const float* in = x.data<float>();
  float* out = y.data<float>();
  const int64_t count = x.numel();
#pragma omp simd simdlen(LANES)
  for (int64_t i = 0; i < count; ++i) out[i] = in[i] * 3 + 1;
}
"""


class EvaluatorScript:
    """It takes a name and gives a number, so that its process never imports PyTorch."""

    def __init__(self, device, sandbox):
        self._device = threading.Lock()

    def ready(self):
        pass

    def evaluate(self, name):
        with self._device:
            time.sleep(1)
        return random.uniform(1, 2)


def run_job(folder, scripted):
    """The real job and workers. Each verdict that a worker hears is also written to a journal."""
    from tests.optimizer.rig import passed, wait_for
    from warpsmith.optimizer.cluster import RayPool
    from warpsmith.optimizer.job import Job
    from warpsmith.optimizer.workers import make_workers

    def journalled(worker):
        work = worker.work

        def work_aloud(task, submit, stop):
            def submit_aloud(proposal):
                outcome = submit(proposal)
                with (folder / "journal").open("a") as journal:
                    journal.write(json.dumps([task.name, outcome.status, outcome.speedup]) + "\n")
                return outcome

            work(task, submit_aloud, stop)

        worker.work = work_aloud
        return worker

    def watch(snapshot):
        (folder / "judges").write_text(str(snapshot.judges))

    class FullPool(RayPool):
        if scripted:
            evaluator = importlib.import_module(__spec__.name).EvaluatorScript  # by a name that actors can import

        def open(self):
            super().open()
            wait_for(lambda: self.size == len(self.devices()), 900)

        def start(self, device_id):
            handle = super().start(device_id)
            if scripted:
                evaluate = handle.evaluate
                handle.evaluate = lambda request: passed(evaluate(request.problem.name))
            return handle

    def worker_factory(*place):
        return list(map(journalled, make_workers(*place)))

    Job(
        folder / "PLAN.md", folder / "out", watch, worker_factory, lambda plan, report: FullPool(ADDRESS, "cpu", report)
    ).run()
    assert not sys.modules["ray"].is_initialized(), "Ray connected again after the job"


def write_plan(folder, problems, gpus, attempts):
    (folder / "problems").mkdir(parents=True)
    for index in range(problems):
        (folder / f"problems/p{index:03}.py").write_text(PROBLEM.format(size=1024 + 16 * index))
        (folder / f"problems/p{index:03}.start.cpp").write_text(KERNEL)
    (folder / "PLAN.md").write_text(
        f"---\nproblems: problems/*\ndevice: cpu\ncluster: {ADDRESS}\nbudget: {{attempts: {attempts}}}\n"
        f"workers: [{{kind: search, count: {gpus}}}]\n---\n"
    )


def start_node(gpus):
    role = ["--head", "--port=6390", "--include-dashboard=false"]
    options = [f"--num-gpus={gpus}", "--num-cpus=4", "--object-store-memory=80000000", "--node-ip-address=127.0.0.1"]
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *role, *options]
    node = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while not any(is_raylet(child) for child in node.children(recursive=True)):
        assert node.poll() is None, "Ray did not start"
        time.sleep(1)
    time.sleep(4)
    return node


def kill_tree(root):
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def kill_judges(node, count):
    judges = [child for child in node.children(recursive=True) if name_of(child).startswith("ray::Evaluator")]
    assert len(judges) >= count
    for judge in judges[:count]:
        judge.kill()


def is_raylet(process):
    with suppress(psutil.Error):
        return process is not None and process.name() == "raylet"
    return False


def name_of(process):
    with suppress(psutil.Error):
        return process.cmdline()[0] if is_raylet(process.parent()) and process.cmdline() else ""
    return ""


def heard(folder):
    journal = folder / "journal"
    return [tuple(json.loads(line)) for line in journal.read_text().splitlines()] if journal.exists() else []


def experiment(folder, problems, gpus, attempts):
    def start_job():
        return psutil.Popen([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--job"])

    def kill_job():
        jobs[-1].kill()
        jobs[-1].wait()
        jobs.append(start_job())

    write_plan(folder, problems, gpus, attempts)
    nodes, jobs, started = [], [], time.monotonic()
    blows = [
        (0.15, "a judge", lambda: kill_judges(nodes[0], 1)),
        (0.3, "a third of the judges", lambda: kill_judges(nodes[0], gpus // 3)),
        (0.5, "the job", kill_job),
    ]
    peak = judges = 0
    try:
        nodes.append(start_node(gpus))
        jobs.append(start_job())
        while jobs[-1].poll() is None:
            assert psutil.virtual_memory().available > SPARE_BYTES, "the machine is short of memory"
            with suppress(OSError, ValueError, IndexError):
                status = Path(f"/proc/{jobs[-1].pid}/status").read_text()
                peak = max(peak, int(status.split("VmHWM:")[1].split()[0]))
                judges = max(judges, int((folder / "judges").read_text()))
            if blows and len(heard(folder)) >= blows[0][0] * attempts:
                _, victim, strike = blows.pop(0)
                print(
                    f"{time.monotonic() - started:.0f} s, {len(heard(folder))} verdicts: killing {victim}", flush=True
                )
                strike()
            time.sleep(0.5)
    finally:
        for process in [*jobs, *nodes]:
            kill_tree(process)

    with closing(sqlite3.connect(folder / "out/ledger.sqlite")) as ledger:
        kept = ledger.execute(
            "SELECT name, status, speedup FROM attempts JOIN problems ON problem = id"
            " JOIN verdicts ON attempt = number AND NOT again"
        ).fetchall()
    summary = json.loads((folder / "out/summary.json").read_text())
    lost = set(heard(folder)) - set(kept)
    print(
        f"exit {jobs[-1].returncode} after {time.monotonic() - started:.0f} s; {judges} judges at most; "
        f"{len(heard(folder))} verdicts heard, {len(kept)} in the ledger, {len(lost)} lost; {summary['statuses']}; "
        f"{summary['solved']} of {problems} solved; the job's peak memory {peak / 1024:.0f} MiB"
    )
    assert (jobs[-1].returncode, blows, lost, len(kept), summary["solved"]) == (0, [], set(), attempts, problems)
    assert judges == gpus
    assert peak * 1024 < 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--problems", type=int, default=235)
    parser.add_argument("--gpus", type=int, default=27)
    parser.add_argument("--attempts", type=int, default=450)
    parser.add_argument("--scripted", action="store_true")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("there is a network here; run it under `unshare --net`")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", OMP_NUM_THREADS="1")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (by default, any other load starves the judges)
    if arguments.job:
        run_job(arguments.folder, arguments.scripted)
    else:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))  # for this cluster alone
        experiment(arguments.folder.absolute(), arguments.problems, arguments.gpus, arguments.attempts)
