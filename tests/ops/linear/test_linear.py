from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import warpsmith as ws
from tests.ops.compare import assert_rows_close, exact_norm, misaligned, normal
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm, rms_norm


@pytest.mark.parametrize("tokens", [1, 7, 70])
@pytest.mark.parametrize(("height", "width"), [(1, 8), (131, 264), (48, 2048), (37, 4360)])
def test_any_shape(device, tokens, height, width):
    x, weight, bias = (normal(*shape, device=device) for shape in ((tokens, width), (height, width), (height,)))
    y = ws.linear(x, weight, bias, out_dtype=torch.float32)
    assert_rows_close(y, x.double() @ weight.double().T + bias)


@pytest.mark.parametrize("leading", [(), (2, 3), (0,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_leading_dimensions_and_views(device, leading, dtype):
    x, weight = normal(*leading, 64, dtype=dtype, device=device), normal(24, 64, dtype=dtype, device=device)
    y = ws.linear(misaligned(x), misaligned(weight))
    assert (y.shape, y.dtype) == ((*leading, 24), dtype)
    assert_rows_close(ws.linear(weight[0], weight), weight[0].double() @ weight.double().T)
    if x.numel():
        assert_rows_close(y, x.double() @ weight.double().T)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_reference_does_not_round_a_float32_result(tokens, dtype):
    x, weight, bias = (normal(*shape, deviation=200, dtype=dtype) for shape in ((tokens, 64), (24, 64), (24,)))
    assert_rows_close(ws.linear(x, weight, bias, out_dtype=torch.float32), x.double() @ weight.double().T + bias)


def test_threads_leave_onednn_enabled():
    x, weight = normal(1, 512), normal(512, 512)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ws.linear, [x] * 500, [weight] * 500))
    assert torch.backends.mkldnn.enabled


def test_a_weight_may_be_the_previous_result(device):
    x = normal(64, 64, deviation=0.1, device=device)
    weight = ws.linear(x, x)
    assert_rows_close(ws.linear(x[0], weight), x[0].double() @ weight.double().T)


def check_projection(device, tokens, dtype):
    x, residual = (
        normal(tokens, 520, dtype=torch.float32, device=device),
        normal(tokens, 40, device=device).float(),
    )
    weight, bias = normal(40, 520, dtype=dtype, device=device), normal(40, dtype=dtype, device=device)
    norm = Norm(normal(520, dtype=torch.float32, device=device), 0.3)
    y = project(x, weight, bias, norm=norm, residual=residual, scale=0.25, dtype=dtype)
    exact = residual + 0.25 * (exact_norm(x, norm) @ weight.double().T + bias)
    assert_rows_close(y, exact, dtype=dtype if tokens > 1 else torch.float32)


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_prologue_and_epilogue(device, tokens):
    check_projection(device, tokens, torch.bfloat16)


def test_the_reference_has_them_too():
    check_projection("cpu", 3, torch.float32)


@pytest.mark.parametrize("width", [8, 2880])
def test_norm(device, width):
    x = normal(3, width, deviation=50, dtype=torch.float32, device=device)
    x[1] = 0
    norm = Norm(normal(width, dtype=torch.float32, device=device), 1e-6)
    assert_rows_close(rms_norm(x, norm, torch.float16), exact_norm(x, norm))


def test_embedding(device):
    table, tokens = (
        normal(50, 1032, device=device),
        torch.tensor([49, 0, 7], dtype=torch.int32, device=device),
    )
    assert torch.equal(embed(table, tokens, 12.0), table[tokens].float() * 12)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((normal(2, 16), normal(4, 8)), {}, r"weight has shape \[4, 8\]; it should be \[N, 16\]"),
        ((normal(2, 12), normal(4, 12)), {}, "multiple of 8"),
        ((normal(), normal(4, 8)), {}, r"x has shape \[\]"),
        ((normal(2, 8), normal(4, 8), normal(5)), {}, r"bias has shape \[5\]; it should be \[4\]"),
        ((normal(2, 8), normal(4, 8)), {"out_dtype": torch.int8}, "out_dtype is torch.int8"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(ws.WarpsmithError, match=message):
        ws.linear(*arguments, **options)
