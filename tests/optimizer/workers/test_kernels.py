"""The starting kernels and the guides' examples, as they stand and with every knob far from its default."""

import runpy
import shutil

import pytest
import torch

from tests.optimizer.workers.bench import PROBLEMS
from warpsmith.judge import load_problem, read_solution
from warpsmith.judge.solution import bind, build
from warpsmith.optimizer.knobs import knobs_of, overridable
from warpsmith.optimizer.workers.languages import LANGUAGES, language_of

KERNELS = [*sorted(PROBLEMS.glob("*/start*.*")), *(language.example for language in LANGUAGES.values())]


def each(*suffixes):
    paths = [path for path in KERNELS if path.name.endswith(suffixes)]
    return pytest.mark.parametrize("path", paths, ids=[f"{path.parent.name}/{path.name}" for path in paths])


def far_end(knob):
    return knob.values[0 if 2 * knob.values.index(knob.default) >= len(knob.values) else -1]


def assert_right(path, device):
    problem, solution = load_problem(path.parent), overridable(read_solution(path))
    workload, libraries = problem.workloads[0], set()
    inputs = problem.draw(workload, device, seed=1)
    expected, bound = problem.reference(workload, device)(*inputs), workload.tolerance
    for defines in ({}, {knob.name: far_end(knob) for knob in knobs_of(solution)}):
        built = build(solution, problem, device, defines=defines)
        outputs = bind(built, problem, workload, device)(inputs, [torch.full_like(like, 99) for like in expected])
        torch.testing.assert_close(outputs, expected, atol=bound.max_atol, rtol=bound.max_rtol)
        libraries.add(built.library or built.solution)
    assert len(libraries) > 1, "the knobs change nothing"


def test_every_problem_has_a_kernel_and_every_kernel_has_knobs():
    assert all(path.with_name("start.cpp").exists() for path in PROBLEMS.glob("*/definition.json"))
    assert all(knobs_of(read_solution(path)) for path in KERNELS)


@pytest.mark.parametrize("language", LANGUAGES.values(), ids=list(LANGUAGES))
def test_an_example_is_in_its_guides_language(language):
    assert language_of(read_solution(language.example)) is language
    assert "knob:" in language.guide


@pytest.mark.slow
@each(".cpp")
def test_cpp_is_right(path):
    assert_right(path, torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.slow
@each(".cu", ".py")
def test_gpu_kernels_are_right(path):
    if not language_of(read_solution(path)).installed:
        pytest.skip("its language is not installed")
    if "hopper" in path.name and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs sm_90a")
    assert_right(path, torch.device("cuda"))


@pytest.mark.targets
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@each(".cu")
def test_cuda_compiles_with_its_largest_settings(path):
    solution = overridable(read_solution(path))
    defines = {knob.name: knob.values[-1] for knob in knobs_of(solution)}
    log = build(solution, None, torch.device("cuda"), defines=defines, architecture="sm_90a").log
    assert " 0 bytes spill stores" in log
    assert "warning" not in log
    assert "serialized" not in log


@pytest.mark.targets
@each("_cute.py")
def test_cute_compiles(path, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    pytest.importorskip("cutlass")
    assert callable(runpy.run_path(str(path))["compiled"](128, 4096))
