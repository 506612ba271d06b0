import gguf
import pytest
import torch

from tests.formats.blocks import GGUF_TYPES
from warpsmith.formats import QUANT_FORMATS, samples


@pytest.mark.parametrize("format", QUANT_FORMATS)
def test_random_rows_are_centred_of_unit_length_and_differ_between_experts(format):
    values = samples.exact_values(samples.random_weight((3, 400, 512), format, torch.Generator().manual_seed(0)))
    assert values.shape == (3, 400, 512)
    assert values.square().sum(-1).mean() == pytest.approx(1, rel=0.1)
    assert values.norm(dim=-1).min() > 0.2
    assert values.mean().abs() < 0.1 * values.std()
    assert (values[0] != values[1]).float().mean() > 0.8


@pytest.mark.parametrize("format", [*GGUF_TYPES, "F16", "F32"])
def test_a_weights_bytes_are_those_of_a_gguf_file(format):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    assert samples.file_bytes(format) == size / block
