"""The integer tensor cores: what they do to activations errs less than rounding those to BF16 would."""

from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.formats.blocks import random_weight
from tests.ops.compare import assert_rows_close, exact_norm, normal, row_errors
from tests.ops.mainloops import with_config
from tests.ops.moe.test_shared_expert import check as check_shared_expert
from tests.ops.test_quantized_weights import quantised_layer
from warpsmith.formats.samples import exact_values
from warpsmith.ops.gemm.imma import ImmaConfig
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm

K = 512


def product(x, weight, launches):
    """x @ weight.T for FP32 tokens. They enter through a norm whose epsilon is so large that it divides by 2^60."""
    norm = Norm(torch.full((K,), 2.0**60, device=x.device), 2.0**120)
    y = project(x, weight, norm=norm, dtype=torch.bfloat16, out_dtype=torch.float32)
    assert set(launches) == {"imma_linear"}
    return y


def floats(*shape, device, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed).to(device)


@pytest.mark.parametrize("format", ["MXFP4", "Q4_0"])
@pytest.mark.parametrize("every", [K, 32, 2], ids=lambda every: f"1 in {every}")
def test_outliers_whose_weights_are_zero(device, launches, format, every):
    """Those are the worst: they set the step of their neighbours, and add nothing to the result."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (32, K), generator=generator)
    codes[:, ::every] = 0 if format == "MXFP4" else 8
    halves = codes.view(32, -1, 2, 16)
    scales = torch.tensor([120] if format == "MXFP4" else [0, 0x24]).expand(32, K // 32, -1)
    weight = ws.Quantized(
        torch.cat([scales, halves[:, :, 0] | halves[:, :, 1] << 4], 2).byte().flatten(1).to(device), format
    )
    values = exact_values(weight).double()
    assert not values[:, ::every].any()

    x = floats(4, K, device=device)
    x[:, ::every] = 3000 * x[:, ::every].sign()
    exact = x.double() @ values.T
    ours, bf16 = row_errors(product(x, weight, launches), exact), row_errors(x.bfloat16().double() @ values.T, exact)
    assert (ours < bf16 / 2).all(), (ours, bf16)


def test_zero_blocks_and_tiny_and_huge_tokens(device):
    weight, values = random_weight("IQ4_XS", (24, K), device)
    for sizes in (1e-30, 1e30), (0.0, 1.0):
        x = floats(2, K, device=device) * torch.tensor(sizes, device=device)[:, None]
        x[:, 64:160] = 0
        x = x.bfloat16()
        y, exact = ws.linear(x, weight, out_dtype=torch.float32).double(), x.double() @ values.double().T
        assert ((y - exact).norm(dim=1) <= 2**-17 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(device, launches, bad):
    (weight, _), x = random_weight("Q4_0", (32, K), device), floats(4, K, device=device)
    clean = product(x, weight, launches)
    x[2, 77] = bad
    y = product(x, weight, launches)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3]], clean[[0, 1, 3]])


def test_a_nan_in_an_moe_layer_stays_in_its_token(device):
    layer, _ = quantised_layer(device, 2, ["IQ4_XS"] * 3)
    clean = layer.run()
    layer.x[0, 5] = torch.nan
    y = layer.run()
    assert y[0].isnan().all()
    assert torch.equal(y[1], clean[1])


def test_a_stack_with_plain_rows_a_norm_and_a_residual(device, launches):
    made = [random_weight(format, (n, 800), device) for format, n in (("Q4_1", 37), ("Q8_0", 16))]
    plain, bias = normal(11, 800, deviation=0.04, device=device), normal(64, device=device)
    x, residual = floats(3, 800, device=device), floats(3, 64, device=device)
    norm = Norm(1 + floats(800, device=device) / 5, 0.1)
    stack = made[0][0], made[1][0], plain
    y = project(x, stack, bias, norm=norm, residual=residual, scale=0.5, dtype=torch.bfloat16)
    values = torch.cat([exact_values(part).double() for part in stack])
    assert launches == ["imma_linear"]
    assert_rows_close(y, residual + 0.5 * (exact_norm(x, norm) @ values.T + bias))


@pytest.mark.parametrize("config", [ImmaConfig(1, 4, 2, 3), ImmaConfig(4, 8, 3, 1)], ids=str)
def test_any_config_gives_the_layer_with_its_biases(device, launches, config):
    layer, exact = quantised_layer(device, 3, ["Q5_0", "Q5_0", "Q8_0"], (8, 2, 800, 160), torch.float16)
    biases = {"gate_up_bias": (8, 320), "down_bias": (8, 800)}
    options = {name: normal(*shape, dtype=torch.float16, device=device) for name, shape in biases.items()}
    with with_config(device, lambda rule, knobs: config):
        assert_rows_close(replace(layer, options=options).run(), replace(exact, options=options).exact())
    assert launches == ["imma_gate_up", "imma_down"]


def test_a_shared_expert_in_another_format(device, launches):
    check_shared_expert(device, 3, 32, kinds=(("MXFP4",) * 3, ("Q8_0",) * 3))
    assert launches[:3] == ["gemv_linear", "imma_gate_up", "imma_down"]
