"""The SIMT GEMM has no bank conflicts, by the addresses that its real source touches on the emulator.

NVIDIA's shared memory and a compute unit's LDS on RDNA2 both have 32 banks of 4 bytes. Each serves a warp in phases
of 128 bytes, and lanes that ask for the same word share it. They differ in which lanes make a phase.
"""

from collections import Counter, defaultdict

import pytest
import torch

import warpsmith as ws
from tests.amd.test_simt_gemm import EVERY_FORMAT, PREFILL, skewed
from tests.emulator import AMD_EMULATOR
from tests.emulator.snippets import write_kernel
from tests.formats.blocks import random_weight
from tests.ops.compare import normal
from tests.ops.test_quantized_weights import quantised_layer
from warpsmith.jit.devices import standing_in

BANKS = 32


def phases(size, write):
    """Consecutive lanes, and for 16-byte reads also the sets of them that AMD documents for its LDS."""
    lanes = 128 // max(size, 4)
    yield from (range(first, first + lanes) for first in range(0, 32, lanes))
    if size == 16 and not write:
        yield from ([*range(first, first + 4), *range(first ^ 20, (first ^ 20) + 4)] for first in (0, 4, 8, 12))


def requests(accesses):
    """What warps ask for: the nth time that their lanes pass one instruction between two barriers."""
    passes, gathered = Counter(), defaultdict(dict)
    for code, phase, offset, size, thread, write in accesses.tolist():
        passes[code, phase, thread] += 1
        gathered[size, write, code, phase, thread // 32, passes[code, phase, thread]][thread % 32] = offset
    return {(size, write, tuple(sorted(offsets.items()))) for (size, write, *_), offsets in gathered.items()}


def ways(size, write, offsets):
    """The most different words that one bank must serve in one phase."""
    offsets, most = dict(offsets), 0
    for lanes in phases(size, write):
        words = {(offsets[lane] + byte) // 4 for lane in lanes if lane in offsets for byte in range(size)}
        most = max([most, *Counter(word % BANKS for word in words).values()])
    return most


@pytest.fixture
def asked(launches, monkeypatch):
    """The different requests of each kernel that has run."""
    found = defaultdict(set)

    def trace(kernel, accesses):
        found[kernel.name] |= requests(accesses)

    monkeypatch.setattr(AMD_EMULATOR, "trace", trace)
    with standing_in(AMD_EMULATOR, torch.device("cpu")):
        yield found


def assert_no_conflicts(found):
    assert {(16, False), (16, True)} <= {request[:2] for request in found} <= {(s, w) for s in (4, 16) for w in (0, 1)}
    assert [request for request in found if ways(*request) > 1] == []


@pytest.mark.parametrize(("stride", "expected"), [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)])
def test_a_conflict_is_seen(asked, tmp_path, stride, expected):
    body = "__shared__ int words[33 * 32]; pdl_wait_and_launch(); words[threadIdx.x * stride] = 1;"
    AMD_EMULATOR.kernel(write_kernel(tmp_path, "int stride", body)).launch(1, 32, stride)
    assert [ways(*request) for request in asked["snippet"]] == [expected]


@pytest.mark.slow
def test_a_layer(asked):
    skewed(quantised_layer("cpu", PREFILL, ["IQ4_XS"] * 3, (4, 2, 256, 256))[0]).run()
    assert_no_conflicts(asked["simt_gate_up"])
    assert_no_conflicts(asked["simt_down"])


@pytest.mark.parametrize("format", [*EVERY_FORMAT, pytest.param("FP8_BLOCK", marks=pytest.mark.slow)])
def test_a_dense_product(asked, format):
    ws.linear(normal(PREFILL, 256), random_weight(format, (70, 256))[0], out_dtype=torch.float32)
    assert_no_conflicts(asked["simt_linear"])
