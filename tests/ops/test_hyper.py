"""The kernels of a hyper-connection, against transformers in FP64."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextGatedResidual

import warpsmith as ws
from tests.ops.compare import assert_rows_close, normal
from warpsmith.formats import plain
from warpsmith.ops.hyper import HyperConnection, Streams, mix_streams
from warpsmith.ops.norm import Norm

BF16, F32 = torch.bfloat16, torch.float32
FUSED = ["hyper_down", "hyper_up"]
slow = pytest.mark.slow


def random_connection(device, count, hidden, rank, dtype=BF16, format=None, injects=True):
    """Its gates lie all over the range from 0 to 1, and its epsilon matters."""
    width = count * hidden
    down, inject = (normal(rows, width, deviation=count * width**-0.5, dtype=dtype) for rows in (rank, count))
    matrices = down, normal(width, rank, deviation=3 * rank**-0.5, dtype=dtype, seed=1)
    down, up = ((ws.quantize(matrix, format) if format else matrix).to(device) for matrix in matrices)
    norm = Norm(1 + normal(width, deviation=0.3, dtype=F32).to(device), 0.5)
    return HyperConnection(count, norm, down, up, inject.to(device) if injects else None)


def random_streams(device, tokens, count, hidden):
    """Each stream is of another size."""
    values = normal(tokens, count, hidden, dtype=F32) * torch.arange(1.0, count + 1)[:, None]
    parts = values, normal(tokens, hidden, dtype=F32), normal(tokens, count, dtype=F32).abs()
    return Streams(*(part.to(device) for part in parts))


def by_transformers(values, layer):
    _, count, hidden = values.shape
    config = SimpleNamespace(hc_count=count, hidden_size=hidden, hc_lowrank=layer.down.shape[0], rms_norm_eps=0.5)
    module = Qwen4ExpTextGatedResidual(config, use_combine=layer.inject is not None)
    matrices = (plain(matrix, F32) for matrix in (layer.down, layer.up, layer.inject) if matrix is not None)
    for parameter, weight in zip(module.parameters(), (layer.norm.weight - 1, *matrices), strict=True):
        parameter.data = weight.cpu().double()
    return module(values.cpu().double().flatten(1))


@pytest.mark.parametrize(
    ("tokens", "sizes", "options", "kernels"),
    [
        (1, (4, 128, 32), {}, FUSED),
        (11, (3, 72, 24), {"dtype": torch.float16}, FUSED),
        (130, (4, 128, 32), {}, None),
        pytest.param(3, (4, 2560, 320), {"format": "Q8_0"}, FUSED, marks=slow),
        pytest.param(6, (2, 5120, 16), {}, FUSED, marks=slow),
        pytest.param(2, (4, 72, 32), {"format": "MXFP4"}, None, marks=slow),  # a block straddles two streams
        pytest.param(2, (4, 128, 32), {}, FUSED, marks=[slow, pytest.mark.portable]),
        *(pytest.param(n, (4, 2048, 256), {"format": "IQ4_XS"}, FUSED, marks=pytest.mark.gpu) for n in (1, 4, 100)),
        pytest.param(700, (4, 2560, 320), {}, None, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_block_gets_its_input_and_the_gates_for_its_output(device, launches, tokens, sizes, options, kernels):
    layer, streams = random_connection(device, *sizes, **options), random_streams(device, tokens, *sizes[:2])
    launches.clear()
    mixed = mix_streams(streams, layer, options.get("dtype", BF16))
    assert launches == kernels if kernels else (launches[0], launches[-1]) == ("hyper_norm", "hyper_mix")
    x, _, gates = by_transformers(streams.summed(), layer)
    assert_rows_close(mixed.values, streams.summed())
    assert_rows_close(mixed.x, x, roundings=2)
    assert_rows_close(mixed.gates, gates, roundings=2, dtype=mixed.x.dtype)


@pytest.mark.parametrize("tokens", [1, pytest.param(130, marks=slow)])
def test_the_heads_has_no_gates_and_streams_need_no_update(device, tokens):
    layer, values = random_connection(device, 4, 128, 32, injects=False), random_streams(device, tokens, 4, 128).values
    mixed = mix_streams(Streams(values), layer, BF16)
    assert mixed.gates is None
    assert torch.equal(mixed.values, values)
    assert_rows_close(mixed.x, by_transformers(values, layer), roundings=2)
