import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.judge.files import CPP, CPU, CUDA, write, write_solution
from warpsmith.judge.problem.schema import DTYPES
from warpsmith.judge.solution import BuildError, bind, build, run_command, solution_from_source
from warpsmith.judge.solution.native import KernelError

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

CONVERT = """
#include "warpsmith.h"
template <class From, class To> void convert(ws::Tensor x, ws::Tensor y) {
  for (int64_t i = 0; i < x.numel(); ++i) y.data<To>()[i] = x.data<From>()[i];
}
void run(const ws::Tensor& x, ws::Tensor& y) {
  if (x.dtype == ws::DType::float16) return convert<ws::float16, float>(x, y);
  if (x.dtype == ws::DType::bfloat16) return convert<ws::bfloat16, float>(x, y);
  if (y.dtype == ws::DType::float16) return convert<float, ws::float16>(x, y);
  convert<float, ws::bfloat16>(x, y);
}
"""
ECHO = """
#include "warpsmith.h"
void run(ws::Tensor x, int64_t integer, double real, bool flag, ws::Tensor y) {
  const double seen[] = {double(x.size(-1)), double(x.data<float>()[1]), double(integer), real, double(flag)};
  std::memcpy(y.data<double>(), seen, sizeof seen);
}
"""
EXTENSION = "#include <torch/extension.h>\ntorch::Tensor run(torch::Tensor x, double scale) { return x * scale; }"


@pytest.fixture
def bound(problem):
    return lambda source: bind(
        build(solution_from_source("a.cpp", source), problem, CPU), problem, problem.workloads[0], CPU
    )


def test_the_documented_example(tmp_path, problem, solves):
    assert solves(write(tmp_path / "mes noyaux/échelle 2.cpp", "\ufeff" + CPP), problem)


def test_several_files_and_defines(tmp_path, problem, solves):
    sources = {
        "src/a.cpp": "float gain();\n" + CPP.replace("* scale", "* gain()"),
        "b é.cpp": "float gain() { return G; }",
    }
    path = write_solution(tmp_path, sources, languages=["cpp"], entry_point="src/a.cpp::run", binding="warpsmith_v1")
    assert solves(path, problem, defines={"G": "0.5f"})
    assert not solves(path, problem, defines={"G": 2})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_convert_as_pytorch_does(bound, dtype):
    call = bound(CONVERT)
    every = torch.arange(1 << 16).to(torch.int16).view(dtype)
    wide = every.float()
    ties = ((wide[:-1].double() + wide[1:].double()) / 2).float()
    rounded = torch.cat([wide, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65520, 3.4e38])])
    for x, expected in ((every, wide), (rounded, rounded.to(dtype))):
        torch.testing.assert_close(*call([x], [torch.empty_like(expected)]), expected, rtol=0, atol=0, equal_nan=True)


def test_arguments_arrive_contiguous_and_exact(bound):
    x = torch.arange(6.0).view(2, 3).T
    [seen] = bound(ECHO)([x, -(2**40), 0.1, True], [torch.zeros(10, dtype=torch.float64)[::2]])
    assert seen.tolist() == [2, 3, -(2**40), 0.1, 1]


def test_wrong_arguments_are_named(bound):
    call, x, y = bound(ECHO), torch.ones(2), torch.zeros(5, dtype=torch.float64)
    cases = [
        ([x, 1, 1.0], "run takes 5 arguments, and the problem has 4"),
        ([1, 1, 1.0, True], "argument 1 is a scalar"),
        ([x, x, 1.0, True], "argument 2 is a tensor"),
        ([x, 1.5, 1.0, True], "argument 2 is a real number"),
        ([x[0], 1, 1.0, True], r"size\(-1\) of a tensor with 0 dimensions"),
    ]
    others = [name for name in DTYPES if name not in ("float32", "float4_e2m1")]
    cases += [([torch.empty(2, dtype=DTYPES[name]), 1, 1.0, True], f"the tensor's {name}$") for name in others]
    for inputs, message in cases:
        with pytest.raises(KernelError, match=message):
            call(inputs, [y])


def test_a_failed_build_has_the_compilers_words(bound):
    with pytest.raises(BuildError, match=r"a\.cpp:1:\d+: error: .*undeclared"):
        bound("int value = undeclared;")
    with pytest.raises(BuildError, match=r"does not load: .*undefined symbol: absent"):
        bound('extern "C" void absent();\nvoid run() { absent(); }')


def test_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path))
    solution, commands = solution_from_source("a.cpp", "void run() {}"), []

    def compiles(**options):
        commands.clear()
        build(solution, None, CPU, run=lambda *command: commands.append(command) or run_command(*command), **options)
        return bool(commands)

    with ThreadPoolExecutor(3) as pool:
        assert all(built.library for built in pool.map(lambda _: build(solution, None, CPU), range(3)))
    assert not compiles()
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert compiles()
    assert compiles(defines={"BLOCK": 1})
    monkeypatch.setattr("warpsmith.judge.solution.toolchain.processor", lambda: "another")
    assert compiles()


def test_each_language_keeps_to_its_device():
    with pytest.raises(BuildError, match="is CUDA, which needs a GPU"):
        build(solution_from_source("a.cu", CUDA), None, CPU)
    with pytest.raises(BuildError, match="for the CPU, and the device is cuda"):
        build(solution_from_source("a.cpp", CPP), None, torch.device("cuda"))


@needs_nvcc
def test_cuda_builds_without_a_gpu_and_reports_registers():
    source = CUDA + '__global__ void hopper() { int pair[] = {PAIR}; asm volatile("wgmma.fence.sync.aligned;"); }'
    solution = solution_from_source("a.cu", source)
    built = build(solution, None, torch.device("cuda"), architecture="sm_90a", defines={"BLOCK": 64, "PAIR": "1,2"})
    assert "for 'sm_90a'" in built.log
    assert "registers" in built.log


@needs_nvcc
@pytest.mark.gpu
def test_cuda_runs(tmp_path, problem, solves):
    path, gpu = write(tmp_path / "a.cu", CUDA), torch.device("cuda", 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert solves(path, problem, gpu)
    with pytest.raises(KernelError, match="CUDA error: invalid"):
        solves(path, problem, gpu, defines={"BLOCK": 4096})


@pytest.mark.slow
def test_a_pytorch_extension(tmp_path, problem, solves):
    assert solves(write(tmp_path / "a.cpp", EXTENSION), problem)


@pytest.mark.parametrize(
    ("source", "binding"),
    [
        ("/*\n#include <torch/extension.h>\n*/", "warpsmith_v1"),
        ("// not /* a comment\n#include <torch/extension.h>", "torch"),
        ('auto files = "tuned/*.json";\n#include "torch/extension.h"', "torch"),
        ("char quote = '\"'; /* \"\n#include <torch/extension.h> */", "warpsmith_v1"),
        ("/* a */ #include <ATen/ATen.h> /* b */", "torch"),
    ],
)
def test_an_include_in_a_comment_does_not_choose_the_binding(source, binding):
    assert solution_from_source("a.cpp", source).spec.binding == binding
