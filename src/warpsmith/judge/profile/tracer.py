"""The job that traces one call, and has NVIDIA's tools look at its kernels. It runs in the solution's sandbox."""

import json
import math
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from warpsmith.judge.memory import flush_buffer
from warpsmith.judge.profile import nsight, sass
from warpsmith.judge.profile.launches import Launch, Sass, Trace
from warpsmith.judge.profile.program import Program
from warpsmith.judge.solution.toolchain import cuda_tool

_MAX_LAUNCHES, _NAME_CHARACTERS = 24, 160  # so that a trace fits in one reply
_GPU_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(frozen=True)
class TracerMain:
    folder: Path  # that holds a `Program`

    def __call__(self, channel: int) -> None:
        os.environ["CUTE_DSL_KEEP_CUBIN"] = "1"  # in the working folder
        with socket.socket(fileno=channel) as judge:
            judge.recv(64)
            program = Program.load(self.folder)
            call = program.warmed_up(0)
            trace = self._on_gpu(program, call) if program.device.type == "cuda" else _on_cpu(call)
            judge.send(_shortened(trace).model_dump_json().encode())
            judge.recv(64)

    def _on_gpu(self, program: Program, call: Callable[[], object]) -> Trace:
        flush_buffer(program.device).sum().item()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            call()
            torch.cuda.synchronize()
        profiler.export_chrome_trace("trace.json")
        trace = Trace(launches=launches_in(json.loads(Path("trace.json").read_text())["traceEvents"]))
        kernels = [launch for launch in trace.launches if launch.blocks]
        if cuobjdump := cuda_tool("cuobjdump"):
            Path("library.so").write_bytes(program.built.library)
            binaries = [Path("library.so"), *Path().rglob("*.cubin"), *program.cache.rglob("*.cubin")]
            add_sass(kernels, (_output([cuobjdump, *sass.OPTIONS, str(binary)]) for binary in binaries))
        else:
            trace.notes.append("There is no summary of the SASS, since cuobjdump is not installed.")
        ncu = cuda_tool("ncu")
        output = _output([ncu, *nsight.OPTIONS, *Program.command(self.folder)]) if ncu else "ncu is not installed"
        for kernel, counters in zip(kernels, measured := nsight.counters(output), strict=False):
            kernel.counters = counters
        if not measured:
            lines = output.strip().splitlines() or ["it printed nothing"]
            cause = next((line for line in lines if "ERROR" in line), lines[-1])
            trace.notes.append(f"There are no counters from Nsight Compute: {cause[:400]}")
        return trace


def launches_in(events: Iterable[dict[str, Any]]) -> list[Launch]:
    """The GPU's work in one of PyTorch's Chrome traces, in the order in which it was launched."""
    work = [(event, event.get("args", {})) for event in events if event.get("cat") in _GPU_EVENTS]
    return [
        Launch(
            name=event["name"],
            seconds=event["dur"] / 1e6,
            blocks=math.prod(details.get("grid", [0])),
            threads=math.prod(details.get("block", [0])),
            registers=details.get("registers per thread", 0),
            shared_bytes=details.get("shared memory", 0),
        )
        for event, details in sorted(work, key=lambda pair: (pair[1].get("correlation", 0), pair[0]["ts"]))
    ]


def add_sass(kernels: Sequence[Launch], dumps: Iterable[str]) -> None:
    """Kernels of one name, such as Triton's for each config, are told apart by their registers."""
    found: dict[tuple[str, int], Sass] = {}
    for dump in dumps:
        found |= {(torch._C._demangle(name), summary.registers): summary for name, summary in sass.summaries(dump)}
    for kernel in kernels:
        alike = (key for key in found if key[0] == kernel.name)
        if key := min(alike, key=lambda key: abs(key[1] - kernel.registers), default=None):
            kernel.sass = found[key]


def _on_cpu(call: Callable[[], object]) -> Trace:
    with torch.autograd.profiler.profile() as profiler:
        call()
    operators = profiler.key_averages()
    return Trace(launches=[Launch(name=op.key, seconds=max(0, op.self_cpu_time_total) / 1e6) for op in operators])


def _shortened(trace: Trace) -> Trace:
    """The longest launches first, and the shortest of very many as one."""

    def kept() -> Iterator[Launch]:
        ranked = sorted(trace.launches, key=lambda launch: -launch.seconds)
        for launch in ranked[:_MAX_LAUNCHES]:
            yield launch.model_copy(update={"name": launch.name[:_NAME_CHARACTERS]})
        if rest := ranked[_MAX_LAUNCHES:]:
            yield Launch(name=f"{len(rest)} more", seconds=sum(launch.seconds for launch in rest))

    return Trace(launches=list(kept()), notes=trace.notes)


def _output(command: Sequence[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return done.stdout.decode(errors="replace")
