"""Linear layers of many tokens, on each of the GEMM's two mainloops."""

import pytest
import torch

import warpsmith as ws
from tests.formats.blocks import GGUF_TYPES
from tests.ops.compare import assert_rows_close, misaligned, normal
from tests.ops.mainloops import both_mainloops, with_tiles
from warpsmith.formats.samples import random_weight
from warpsmith.ops.linear import project


def exact(x, weight):
    return x.double() @ (weight.dequantize() if isinstance(weight, ws.Quantized) else weight).double().T


@both_mainloops
@pytest.mark.parametrize(
    ("tokens", "height", "width", "dtype"), [(33, 13, 8, torch.float16), (260, 392, 200, torch.bfloat16)]
)
def test_ragged_edges(device, mainloop, tokens, height, width, dtype):
    x, weight, bias = (
        normal(*shape, dtype=dtype, device=device) for shape in [(tokens, width), (height, width), (height,)]
    )
    assert_rows_close(ws.linear(x, weight, bias), exact(x, weight) + bias)


@both_mainloops
def test_the_largest_tile_and_more_tiles_than_a_band(device, mainloop):
    x, weight = normal(17 * 128 + 5, 8, device=device), normal(264, 8, device=device)
    with with_tiles(device, block_m=128, block_n=256, stages=2):
        assert_rows_close(ws.linear(x, weight), exact(x, weight))


@both_mainloops
def test_a_stack_of_formats_with_a_residual(device, mainloop):
    x, generator = normal(60, 256, device=device), torch.Generator(device).manual_seed(0)
    parts = random_weight((72, 256), "Q4_K", generator), misaligned(normal(8, 256, device=device, deviation=0.06))
    bias, residual = normal(80, device=device), normal(60, 80, dtype=torch.float32, device=device)
    y = project(x, parts, bias, dtype=x.dtype, residual=residual, scale=0.5)
    expected = residual + 0.5 * (torch.cat([exact(x, part) for part in parts], 1) + bias)
    assert_rows_close(y, expected, dtype=torch.bfloat16, roundings=0.5)


@pytest.mark.slow
@both_mainloops
@pytest.mark.parametrize("format", [*GGUF_TYPES, "FP8_BLOCK"])
def test_every_format(device, mainloop, format):
    x, weight = normal(40, 512, device=device), random_weight((72, 512), format, torch.Generator(device).manual_seed(0))
    assert_rows_close(ws.linear(x, weight, out_dtype=torch.float32), exact(x, weight), dtype=torch.bfloat16)
