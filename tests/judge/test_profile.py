import subprocess
import sys
from pathlib import Path

import pytest

from tests.judge.cases import assert_status, python
from tests.judge.files import CUDA
from tests.judge.files import write_problem as write_documented
from warpsmith.errors import DeviceError
from warpsmith.judge import Profile, Ratio, Status, Verdict, load_problem
from warpsmith.judge.profile import nsight, sanitizer, sass
from warpsmith.judge.profile.launches import Counters, Launch, Sass, Sm, Trace
from warpsmith.judge.profile.program import DONE
from warpsmith.judge.profile.tracer import add_sass, launches_in
from warpsmith.judge.solution import solution_from_source
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing

H100 = Sm(132, 2048, 65536, 228 << 10)


def test_a_profile_names_where_the_time_goes(judge, gate, few_rounds):
    [profile] = judge.profile(gate, python("def run(x, weight): return torch.tanh(x) * weight"))
    assert any("tanh" in launch.name for launch in profile.trace.launches), profile
    assert str(profile).splitlines()[-1].startswith("It takes ")
    [failed] = judge.profile(gate, python("def run(x, weight): return x"))
    assert str(failed).startswith("rows=16: INCORRECT_NUMERICAL")


def test_the_summary_of_real_sass(tmp_path):
    from cuda.bindings import nvrtc

    from warpsmith.jit import nvrtc as loader

    source = b"""
        __global__ void gather(const float4* wide, const int* index, float* out) {
          float spilled[1024];
          for (int i = 0; i < 16; ++i) reinterpret_cast<float4*>(spilled)[i * 7] = wide[i * 32 + threadIdx.x];
          __syncthreads();
          out[threadIdx.x] = __expf(spilled[index[threadIdx.x]]);
        }
    """
    loader.version()  # finds the library
    program = nvrtc.nvrtcCreateProgram(source, b"gather.cu", 0, [], [])[1]
    assert not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90a"])[0]
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    (tmp_path / "gather.cubin").write_bytes(cubin)
    [tool] = {path.resolve() for entry in sys.path for path in Path(entry).glob("nvidia/*/bin/cuobjdump")}
    command = [tool, *sass.OPTIONS, tmp_path / "gather.cubin"]
    dump = subprocess.run(command, env={"PATH": str(tool.parent)}, capture_output=True, text=True, check=True).stdout
    kernel = Launch(name="gather(float4 const*, int const*, float*)", seconds=1)
    add_sass([kernel], [dump])
    kinds = kernel.sass.kinds
    assert kinds.pop("local memory") > 1
    assert kinds == {
        "128-bit global load": 16,
        "narrower global load": 1,
        "global store": 1,
        "barrier": 1,
        "special function": 1,
    }
    assert kernel.sass.registers > 8


def test_launches_are_read_from_a_chrome_trace():
    details = {"grid": [8, 2, 1], "block": [128, 1, 1], "registers per thread": 40, "shared memory": 512}
    events = [
        {"cat": "kernel", "name": "second", "ts": 9, "dur": 2.5, "args": details | {"correlation": 7}},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 1, "dur": 9},
        {"cat": "gpu_memset", "name": "first", "ts": 3, "dur": 1, "args": {"correlation": 5}},
    ]
    kernel = Launch(name="second", seconds=2.5e-6, blocks=16, threads=128, registers=40, shared_bytes=512)
    assert launches_in(events) == [Launch(name="first", seconds=1e-6), kernel]


def test_counters_are_read_from_nsight_computes_csv():
    rows = [
        (0, "dram__throughput.avg.pct_of_peak_sustained_elapsed", "81.5"),
        (0, "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", "1,000"),
        (0, "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum", "4,000"),
        (1, "dram__throughput.avg.pct_of_peak_sustained_elapsed", "n/a"),
        (1, "smsp__average_warps_issue_stalled_barrier_per_issue_active.ratio", "3.5"),
    ]
    output = '==PROF== Connected\n"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
    output += "".join(f'"{number}","k(int, int)","{name}","","{value}"\n' for number, name, value in rows)
    first, second = Counters(throughputs={"DRAM": 81.5}, bank_conflicts=0.25), Counters(stalls={"barrier": 3.5})
    assert nsight.counters(output) == [first, second]
    assert nsight.counters("==ERROR== ERR_NVGPUCTRPERM") == []


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "expected"),
    [
        (256, 32, 0, (1, "threads")),
        (32, 16, 0, (0.5, "blocks")),
        (256, 65, 0, (0.375, "registers")),
        (128, 32, 100 << 10, (0.125, "shared memory")),
    ],
)
def test_occupancy(threads, registers, shared, expected):
    assert (
        H100.occupancy(Launch(name="", seconds=0, threads=threads, registers=registers, shared_bytes=shared))
        == expected
    )


@pytest.mark.parametrize(
    ("limit", "unit", "fields", "words"),
    [
        (90e-6, "memory", {}, "near the limit that memory's bandwidth sets"),
        (10e-6, "memory", {"blocks": 8}, "8 blocks leave most of the 132 SMs idle"),
        (10e-6, "matrix bf16", {"sass": Sass(kinds={"shared load": 9})}, "without the tensor cores"),
        (10e-6, "memory", {"sass": Sass(kinds={"narrower global load": 9})}, "128 bits"),
        (10e-6, "vector", {"counters": Counters(bank_conflicts=0.6, throughputs={"L1": 80})}, "Bank conflicts"),
        (10e-6, "vector", {"counters": Counters(stalls={"wait": 1, "barrier": 5})}, "wait for each other at barriers"),
    ],
)
def test_the_conclusion_says_what_binds(limit, unit, fields, words):
    times = Timing((100e-6, 100e-6))
    names = {"problem": "p", "solution": "s", "workload": {"axes": {}}, "hardware": "", "libraries": {}}
    verdict = Verdict(
        **names, status=Status.PASSED, performance=Performance(times, times, Ratio(1, 1, 1), 0, True, limit, unit)
    )
    launch = Launch(**{"name": "k", "seconds": 98e-6, "blocks": 1024, "threads": 256, "registers": 32} | fields)
    assert words in str(Profile(verdict, Trace(launches=[launch]), H100)).splitlines()[-1]


def test_only_a_whole_clean_log_passes_the_sanitizer():
    clean = "========= ERROR SUMMARY: 0 errors\n"
    assert sanitizer.fault_in(f"{DONE}\n{clean}") is None
    fault = "========= Invalid __global__ read of size 4 bytes\n=========     at scale(float *)+0x70\n"
    assert sanitizer.fault_in(fault) == "Invalid __global__ read of size 4 bytes at scale(float *)+0x70"
    for log in (clean, f"========= Error: Device not supported\n{DONE}\n========= ERROR SUMMARY: 1 error", ""):
        with pytest.raises(DeviceError):
            sanitizer.fault_in(log)


@pytest.mark.gpu
def test_a_cuda_kernels_profile_and_sanitizer(judge, tmp_path):
    problem = load_problem(write_documented(tmp_path))
    [profile] = judge.profile(problem, solution_from_source("scale.cu", CUDA))
    [launch] = profile.trace.launches
    assert (launch.threads, launch.sass.kinds["global store"]) == (256, 1), profile
    overreading = CUDA.replace("out[i] = product;", "out[i] = product + (float(in[i + 8]) == 1e30f);")
    verdict = judge.sanitize(problem, solution_from_source("scale.cu", overreading))
    if verdict is None:
        pytest.skip("compute-sanitizer does not run here")
    assert_status(verdict, "RUNTIME_ERROR", "Invalid __global__ read")
    assert_status(judge.sanitize(problem, solution_from_source("scale.cu", CUDA)), "PASSED")
