"""Products on packed weights, against FP64 products of the weights that the Python decoders give."""

import os

import pytest
import torch

import warpsmith as ws
from warpsmith import formats
from warpsmith.formats import QUANT_FORMATS
from warpsmith.formats.samples import exact_values, random_weight
from warpsmith.ops.cpu import SWITCH
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm

FP32 = torch.float32
ON_GRIDS = [name for name, format in QUANT_FORMATS.items() if "{grid}" in format.template]  # each compiles apart
FORMATS = [pytest.param(name, marks=[pytest.mark.slow] if name in ON_GRIDS[1:] else []) for name in QUANT_FORMATS]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def error(y, exact):
    return float((y - exact).norm() / exact.norm())


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_at_every_size(cpu, format):
    if format in ON_GRIDS and os.environ[SWITCH] != "native":
        pytest.skip("the GPU's readers have no code for any one instruction set")
    generator, unit = seeded(), {"NVFP4": 32, "FP8_BLOCK": 16}.get(format) or max(QUANT_FORMATS[format].block, 8)
    for rows, width in (1, unit), (21, 3 * unit), (70, 1280 + unit):
        weight = random_weight((rows, width), format, generator)
        values = exact_values(weight)
        ids = torch.arange(rows, dtype=torch.int32)
        torch.testing.assert_close(embed(weight, ids), values, rtol=2e-7, atol=1e-7 * float(values.abs().max()))
        for tokens in 1, 2, 8, 10, 11, 150:
            x = torch.randn(tokens, width, generator=generator)
            exact = x.double() @ values.double().T
            worst = (project(x, weight, dtype=FP32) - exact).abs().max()
            assert worst < 3e-6 * x.norm(dim=1).max() * values.norm(dim=1).max()


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "Q6_K", "Q8_0", "MXFP4", "Q3_K"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_outliers_with_weights_of_zero_cost_less_than_bf16_does(cpu, format, tokens):
    """Every span of 16 activations has one that is 3,000 times the rest, and adds nothing to the result."""
    generator, quant = seeded(1), QUANT_FORMATS[format]
    codes, headers, _ = formats.flatten(random_weight((64, 1024), format, generator))
    if format == "Q3_K":  # zero is a third bit above two zeros
        codes[..., ::4] &= 0xFC
        headers[..., :32:4] |= 0x11
    else:
        fields, scales = quant.unpack(codes.flatten(0, 1), headers.flatten(0, 1))
        fields[:, ::16] = {"Q4_0": 8, "Q6_K": 32, "Q8_0": 128}.get(format, 0)
        if format == "Q4_K":  # the minimum is 5 times the scale
            fields[:, ::16], scales[:, 2:4], scales[:, 4::2] = 5, scales[:, :2], scales[:, 4::2] % 12 + 1
            scales[:, 5::2] = 5 * scales[:, 4::2]
        codes, headers = (plane.view(64, codes.shape[1], -1) for plane in quant.pack(fields, scales))
    weight = formats.unflatten(codes, headers, format, 1024)
    values = exact_values(weight).double()
    assert not values[:, ::16].any()

    x = torch.randn(tokens, 1024, generator=generator)
    x[:, ::16] = 3000 * (1 + 0.01 * x[:, ::16]) * x[:, ::16].sign()
    exact = x.double() @ values.T
    assert error(project(x, weight, dtype=FP32), exact) < 0.7 * error(x.bfloat16().double() @ values.T, exact)


@pytest.mark.parametrize("format", ["Q4_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS"])
@pytest.mark.parametrize("byte", [0, 255])
def test_the_largest_codes_times_the_largest_activations_do_not_overflow(cpu, format, byte):
    codes, headers, _ = formats.flatten(random_weight((4, 256), format, seeded()))
    codes[:], headers[..., : QUANT_FORMATS[format].header_bytes - QUANT_FORMATS[format].scale_bytes] = byte, byte
    weight = formats.unflatten(codes, headers, format, 256)
    x = torch.tensor([[1.0], [-1.0], [1e-20]]).expand(3, 256)
    exact = x.double() @ exact_values(weight).double().T
    assert all(error(y, row) < 1e-5 for y, row in zip(project(x, weight, dtype=FP32), exact, strict=True))


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "BF16"])
@pytest.mark.parametrize("tokens", [2, 10])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_undefined_activation_spoils_its_own_token_alone(cpu, format, tokens, bad):
    weight, x = random_weight((20, 512), format, seeded()), torch.randn(tokens, 512, generator=seeded())
    x[1, 300] = bad
    finite = project(x, weight, dtype=FP32).isfinite()
    assert not finite[1].any()
    assert finite.sum() == 20 * (tokens - 1)


@pytest.mark.parametrize("width", [512, 12288])
def test_a_draft_gets_the_bits_of_a_lone_token(cpu, width):
    weight, x = random_weight((20, width), "Q4_K", seeded()), torch.randn(8, width, generator=seeded())
    assert torch.equal(project(x, weight, dtype=FP32), torch.cat([project(row[None], weight, dtype=FP32) for row in x]))


def test_every_fp8_and_fp16_number_is_read_exactly(cpu):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    fp8 = ws.Quantized(codes, "FP8_BLOCK", scales=torch.ones(1, 1))
    fp16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(2, -1)
    for table, expected in (fp8, codes.view(torch.float8_e4m3fn)), (fp16, fp16):
        found = embed(table, torch.tensor([0, 1], dtype=torch.int32))
        torch.testing.assert_close(found, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_a_stack_of_views_with_its_norm_bias_and_residual(cpu, tokens):
    generator = seeded()
    parts = (
        random_weight((40, 256), "Q4_K", generator)[::2],
        torch.randn(5, 300, generator=generator).bfloat16()[:, 3:259] / 16,
        random_weight((3, 9, 256), "Q6_K", generator)[1],
    )
    x, residual = torch.randn(tokens, 256, generator=generator), torch.randn(tokens, 34, generator=generator)
    norm, bias = Norm(torch.rand(256, generator=generator), 0.3), torch.randn(34, generator=generator).bfloat16()
    y = project(x, parts, bias, dtype=torch.bfloat16, norm=norm, residual=residual, scale=0.25)
    normed = torch.rms_norm(x, [256], norm.weight, norm.epsilon)
    torch.testing.assert_close(y, residual + 0.25 * (normed @ torch.cat([*map(exact_values, parts)]).T + bias))
