import pytest
import torch

from warpsmith import jit, measure
from warpsmith.measure.ceilings import TILE_BYTES, stream


@pytest.mark.parametrize("blocks", [1, 2, 7])
def test_the_streaming_kernel_reads_every_word_once(device, blocks):
    data = torch.randint(-(2**31), 2**31, (5, TILE_BYTES // 4), dtype=torch.int32, device=device)
    sums = stream(jit.gpu_for(device), data, blocks)
    assert sums.sum().item() % 2**32 == data.sum().item() % 2**32


def test_the_cpus_bandwidth_is_in_bytes_a_second():
    assert 1e8 < measure.read_bandwidth(torch.device("cpu")) < 1e13


@pytest.mark.gpu
def test_pytorch_reads_no_faster_than_the_ceiling():
    data = torch.rand(256 << 20, device="cuda")
    theirs = data.nbytes / measure.compare({"sum": [data.sum]}, data.device)["sum"].median
    assert 0.98 * theirs < measure.read_bandwidth(data.device) < 1.5 * theirs
