"""The problems that we ship: each loads and runs, has the work that arithmetic on paper gives, and is fair."""

from pathlib import Path

import pytest
import torch

from warpsmith.judge.problem import load_problem
from warpsmith.measure import Unit, count_work

FOLDER = Path(__file__).parents[1] / "problems"
CPU = torch.device("cpu")


def distinct(ids):
    return len(ids.unique())


# For each first workload: bytes read, bytes written, BF16 matrix operations and special functions.
EXPECTED = {
    "rms_norm": (2 * 17 * 4096, 2 * 16 * 4096, 0, 16),
    "residual_rms_norm": (2 * 33 * 4096, 2 * 32 * 4096, 0, 16),
    "layer_norm": (4 * 18 * 2048, 4 * 16 * 2048, 0, 16),
    "group_norm_silu": (4 * 256 * 1026, 4 * 256 * 1024, 0, 256 * 1024),
    "softmax": (4 * 2048 * 1024, 4 * 2048 * 1024, 0, 2048 * 1024),
    "cross_entropy": (16 * (2 * 32768 + 4), 4 * 16, 0, 16 * 32768),
    "rope": (16 * (2 * 4096 + 4 * 128), 2 * 16 * 4096, 0, 0),
    "swiglu": (2 * 16 * 8192, 2 * 16 * 4096, 0, 16 * 4096),
    "bias_gelu": (4 * 17 * 4096, 4 * 16 * 4096, 0, 16 * 4096),
    "embedding_bag": (lambda inputs: 2 * 256 * distinct(inputs[1]) + 4 * 16 * 16, 2 * 16 * 256, 0, 0),
    "gemm": (2 * (128 + 1024) * 1024, 2 * 128 * 1024, 2 * 128 * 1024**2, 0),
    "gemv": (2 * 2049 * 2048, 2 * 2048, 2 * 2048**2, 0),
    "swiglu_mlp": (2 * 1024 * (1 + 3 * 1536), 2 * 1024, 6 * 1024 * 1536, 1536),
    "attention": (6 * 8 * 256 * 64, 2 * 8 * 256 * 64, 4 * 64 * 8 * 256**2, 8 * 256**2),
    "causal_attention": (2 * 12 * 256 * 128, 2 * 8 * 256 * 128, 4 * 128 * 8 * 128 * 257, 8 * 128 * 257),
    "paged_decode": (2 * 128 * (32 + 2 * 4 * 1024) + 4 * 64, 2 * 32 * 128, 4 * 128 * 32 * 1024, 32 * 1024),
    "top_k_routing": (4 * 16 * 128, 8 * 16 * 8, 0, 16 * 8),
    "moe": (
        lambda inputs: 6 * 512 * 256 * distinct(inputs[3]) + 2 * 2 * 512 + 8 * 4,
        2 * 2 * 512,
        4 * 6 * 512 * 256,
        4 * 256,
    ),
    "moe_combine": (16 * 8 * (2 * 2048 + 8), 2 * 16 * 2048, 0, 0),
    "dequantize_int4": (64 * (2048 + 2 * 32), 2 * 64 * 4096, 0, 0),
    "dequantize_fp8": (128 * 4096 + 4 * 32, 2 * 128 * 4096, 0, 0),
    "int8_gemv": (2048 * (2 + 2048 + 4), 2 * 2048, 2 * 2048**2, 0),
}


def test_every_problem_is_listed():
    assert {path.parent.name for path in FOLDER.glob("*/definition.json")} == set(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_work_is_as_worked_out(name):
    problem = load_problem(FOLDER / name)
    workload = problem.workloads[0]
    inputs = problem.draw(workload, CPU, 0)
    work = count_work(problem.reference(workload, CPU), inputs)
    read, *rest = EXPECTED[name]
    operations = [work.operations.get(unit, 0) for unit in (Unit.MATRIX_BF16, Unit.SPECIAL)]
    assert work.read_bytes == (read(inputs) if callable(read) else read)
    assert [work.written_bytes, *operations] == rest
    assert not work.uncounted


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXPECTED)
def test_the_tolerance_passes_more_precision_and_fails_an_error_of_five_percent(name, index):
    problem = load_problem(FOLDER / name)
    workload = problem.workloads[index]
    inputs = problem.draw(workload, CPU, 1)
    outputs = problem.reference(workload, CPU)(*inputs)
    assert [(output.shape, output.dtype) for output in outputs] == problem.declared_outputs(workload)

    unrounded = {}
    source = problem.source.replace(".float()", ".double()").replace(".bfloat16()", "")
    exec(source.replace("torch.zeros(x.shape, device=x.device)", "torch.zeros_like(x)"), unrounded)
    exact = unrounded["run"](*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs))
    bounds = {"atol": workload.tolerance.max_atol, "rtol": workload.tolerance.max_rtol}
    for output, better in zip(outputs, exact if isinstance(exact, tuple) else [exact], strict=True):
        assert torch.allclose(better.to(output.dtype).double(), output.double(), **bounds)
        assert not torch.allclose(1.05 * output.double(), output.double(), **bounds)
