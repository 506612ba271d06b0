import pickle

import gguf
import pytest
import torch

import warpsmith as ws
from tests.formats.blocks import (
    GGUF_TYPES,
    OTHER_TYPES,
    PLAIN_TYPES,
    WIDE_GRID_TYPES,
    by_definition,
    decoded,
    random_bytes,
    random_weight,
)
from tests.ops.compare import normal, row_errors
from warpsmith.formats import quantized, samples
from warpsmith.formats.repack import ternary_as_q2_0


def assert_same_bits(actual, expected):
    actual, numbers = actual.cpu(), ~expected.isnan()
    assert torch.equal(actual.isnan(), ~numbers)
    assert torch.equal(actual.view(torch.int32)[numbers], expected.view(torch.int32)[numbers])


def check_any_bits(format, device):
    data, expected = decoded(format, random_bytes(format, (3, 37, 768)))
    weight = ws.Quantized(data, format).to(device)
    assert (weight.shape, weight.format) == (expected.shape, format)
    assert weight.nbytes <= 1.04 * data.nbytes
    assert_same_bits(weight.dequantize(torch.float32), expected)
    assert_same_bits(weight[1:, ::2].dequantize(torch.float32), expected[1:, ::2].contiguous())
    assert_same_bits(weight[2, 5].dequantize(torch.float32), expected[2, 5])


@pytest.mark.parametrize("format", GGUF_TYPES + WIDE_GRID_TYPES + PLAIN_TYPES)
def test_the_decoder_equals_the_gguf_package(format):
    check_any_bits(format, "cpu")


@pytest.mark.parametrize("format", GGUF_TYPES + WIDE_GRID_TYPES + PLAIN_TYPES)
def test_the_reader_equals_the_gguf_package(device, format):
    check_any_bits(format, device)


def check_definition(format, device):
    data, options, expected = by_definition(format, (3, 37, 768))
    weight = ws.Quantized(data, format, **options).to(device)
    assert torch.equal(weight.dequantize().cpu(), expected)
    assert torch.equal(weight[1:, ::2].dequantize().cpu(), expected[1:, ::2])
    assert weight.nbytes <= 1.09 * expected.numel() * samples.file_bytes(format)


@pytest.mark.parametrize("format", OTHER_TYPES)
def test_the_decoder_equals_the_definition(format):
    check_definition(format, "cpu")


@pytest.mark.parametrize("format", OTHER_TYPES)
def test_the_reader_equals_the_definition(device, format):
    check_definition(format, device)


def test_nvfp4_blocks_equal_the_gguf_package(device):
    """The width leaves a short last block. A factor of all ones is no number, and llama.cpp never writes it."""
    blocks = random_bytes("NVFP4", (2, 37, 704))
    blocks[..., :4][blocks[..., :4] == 0xFF] = 0x7F
    data, expected = decoded("NVFP4", blocks)
    assert torch.equal(ws.Quantized(data, "NVFP4").dequantize(), expected)
    weight = ws.Quantized(data.to(device), "NVFP4", global_scale=torch.tensor(0.25))
    assert torch.equal(weight.dequantize().cpu(), expected / 4)


@pytest.mark.parametrize("format", ["TQ1_0", "TQ2_0"])
def test_ternary_blocks_are_held_exactly(format):
    data, expected = decoded(format, random_bytes(format, (2, 5, 512)))
    assert_same_bits(ws.Quantized(ternary_as_q2_0(data, format), "Q2_0").dequantize(), expected)


def check_fp8(device):
    weight, values = random_weight("FP8_BLOCK", (2, 130, 272), device)
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(weight.dequantize(torch.bfloat16), values.bfloat16())
    rows, scales = normal(2, 3, 272).to(torch.float8_e4m3fn), normal(2, 3, 1, dtype=torch.float32)
    by_row = ws.Quantized(rows, "FP8_BLOCK", scales=scales).to(device)
    assert torch.equal(by_row.dequantize().cpu(), rows.float() * scales)
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    every = ws.Quantized(codes, "FP8_BLOCK", scales=torch.ones(1, 1)).to(device)
    assert_same_bits(every.dequantize(), codes.view(torch.float8_e4m3fn).float())


def test_the_fp8_decoder():
    check_fp8("cpu")


def test_the_fp8_reader(device):
    check_fp8(device)


def test_mxfp4_in_gpt_oss_order_equals_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 256, (2, 5, 3, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(100, 140, (2, 5, 3), dtype=torch.uint8, generator=generator)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.cpu()
    assert torch.equal(ws.Quantized(blocks, "MXFP4", scales=scales).dequantize(), expected)
    assert torch.equal(ws.Quantized(blocks.flatten(2), "MXFP4", scales=scales).dequantize(), expected)


# On normal weights llama.cpp's own IQ4_XS quantiser, without an importance matrix, has an error of 0.077.
@pytest.mark.parametrize(("format", "most"), [("Q8_0", 0.0055), ("IQ4_XS", 0.078), ("MXFP4", 0.117), ("FP8", 0.027)])
def test_quantising(format, most):
    weight = normal(2, 130, 512, deviation=0.02)
    assert row_errors(ws.quantize(weight, format).dequantize().flatten(), weight.flatten()) < most


@pytest.mark.parametrize("format", ["Q8_0", "IQ4_XS", "MXFP4", "FP8"])
@pytest.mark.parametrize("view", [lambda w: w[:, :256], lambda w: w[:, :128].T], ids=["columns", "transposed"])
def test_a_view_quantises_as_its_copy_does(format, view):
    weight = view(normal(256, 512, dtype=torch.float32))
    assert torch.equal(ws.quantize(weight, format).dequantize(), ws.quantize(weight.contiguous(), format).dequantize())


@pytest.mark.parametrize("format", ["Q8_0", "MXFP4"])
def test_quantising_agrees_with_the_gguf_package(format):
    weight, kind = normal(64, 256, dtype=torch.float32), gguf.GGMLQuantizationType[format]
    expected = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert torch.equal(ws.quantize(weight, format).dequantize(), expected)


@pytest.mark.parametrize("format", ["Q8_0", "IQ4_XS", "MXFP4", "FP8"])
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38, 1e-9])
def test_zeros_and_tiny_blocks_give_no_nan(device, format, size):
    weight = ws.quantize(normal(8, 256, dtype=torch.float32, device=device) * size, format)
    assert weight.dequantize().abs().max() <= 8 * size
    assert ws.linear(normal(1, 256, device=device), weight).abs().max() <= 1e-6


def test_more_matrices_than_one_grid_holds(device, launches, monkeypatch):
    weight = ws.quantize(normal(5, 3, 64, device=device), "Q8_0")
    expected = weight.dequantize()
    monkeypatch.setattr(quantized, "MAX_MATRICES", 2)
    assert torch.equal(weight.dequantize(), expected)
    assert len(launches) == 1 + 3


@pytest.mark.parametrize("format", ["Q4_K", "F16"])
def test_a_weight_pickles(format):
    weight = ws.Quantized((torch.arange(288) % 60).byte().view(2, 144), format)
    assert torch.equal(pickle.loads(pickle.dumps(weight)).dequantize(), weight.dequantize())


BYTES = torch.zeros(4, 136, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ws.Quantized(BYTES, "Q9"), "format is 'Q9'; it should be one of IQ4_XS"),
        (lambda: ws.Quantized(BYTES, "Q4_K"), "136 bytes a row; Q4_K needs a multiple of 144"),
        (lambda: ws.Quantized(BYTES.float(), "IQ4_XS"), "data is torch.float32"),
        (lambda: ws.Quantized(BYTES[:0], "IQ4_XS"), "at least one row"),
        (lambda: ws.Quantized(BYTES, "IQ4_XS", scales=BYTES), "scales is given"),
        (lambda: ws.Quantized(BYTES[:, :128], "FP8_BLOCK"), "scales is a NoneType"),
        (lambda: ws.Quantized(BYTES[:, :128], "FP8_BLOCK", scales=torch.ones(2, 1)), r"should be \[1, 1\]"),
        (lambda: ws.Quantized(BYTES, "NVFP4"), "136 bytes a row; NVFP4 needs a multiple of 36"),
        (lambda: ws.Quantized(BYTES[:, :128], "NVFP4", scales=BYTES[:, :8]), r"should be \[4, 16\]"),
        (lambda: ws.Quantized(BYTES[:, :36], "NVFP4", global_scale=torch.ones(4)), r"global_scale has shape \[4\]"),
        (lambda: ws.Quantized(BYTES[:, :128], "INT4_G128", scales=torch.ones(4, 1)), r"should be \[4, 2\]"),
        (lambda: ws.Quantized(BYTES, "INT4_G128", scales=torch.ones(4, 2)), "needs a multiple of 64"),
        (lambda: ws.Quantized(BYTES, "IQ4_XS", zeros=BYTES), "zeros is given"),
        (lambda: ws.Quantized(BYTES, "IQ4_XS", global_scale=torch.ones(1)), "global_scale is given"),
        (lambda: ws.Quantized(BYTES, "MXFP4", scales=BYTES[:, :8]), r"should be \[4, 8, 16\]"),
        (lambda: ws.Quantized(BYTES, "IQ4_XS")[0, :8], "the index is"),
        (lambda: ws.Quantized(BYTES, "IQ4_XS").dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: ws.quantize(torch.ones(4, 32), "IQ4_XS"), "K a multiple of 256"),
        (lambda: ws.quantize(torch.ones(4, 256), "Q6_K"), "format is 'Q6_K'"),
        (lambda: ws.quantize(torch.full((4, 32), torch.nan), "Q8_0"), "NaN"),
        (lambda: ws.quantize(torch.full((4, 32), 1e300, dtype=torch.float64), "MXFP4"), "finite in float32"),
        (lambda: ws.quantize(torch.ones(4, 32).to(torch.float8_e4m3fn), "Q8_0"), "weight is torch.float8_e4m3fn"),
        (lambda: ws.quantize(torch.full((4, 32), 1e9), "Q8_0"), "too large"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ws.WarpsmithError, match=message):
        call()
