"""Experts that lie partly on the host give the bits of resident ones, wherever they are."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.ops.compare import normal
from warpsmith import formats, jit
from warpsmith.offload.pool import ExpertPool, slabs
from warpsmith.offload.prefetcher import ExpertPrefetcher
from warpsmith.offload.table import ExpertTable, blob_bytes
from warpsmith.ops.moe import Activation, Experts, MoeLayer, feed_forward
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing, choose

EXPERTS, TOP_K, HIDDEN, INNER, LAYERS = 16, 2, 64, 32, 3
DTYPE = torch.float16
PLAIN, MIXED = (None, None, None), ("Q8_0", "MXFP4", "FP8_BLOCK")
MANY = 130  # tokens, which are too many to read the experts in place


class Twins:
    """The same layers twice: resident, and in one pool."""

    def __init__(self, device, kinds=PLAIN, on_host=20):
        self.device, self.generator = device, np.random.default_rng(0)
        self.resident = [self._mixture(kinds, seed) for seed in range(LAYERS)]
        staging = self._mixture(kinds, LAYERS).experts[:3]
        size = blob_bytes(staging)
        self.pool = ExpertPool(jit.gpu_for(device), device, LAYERS * EXPERTS, on_host, size)
        prefetcher, self.offloaded = ExpertPrefetcher(EXPERTS * size, device), []
        for index, mixture in enumerate(self.resident):
            for target, source in zip(staging, mixture.experts, strict=False):
                formats.copy(target, source) if isinstance(target, formats.Quantized) else target.copy_(source)
            table = ExpertTable(staging, self.pool, index * EXPERTS, prefetcher)
            self.offloaded.append(replace(mixture, experts=Experts(*staging, *mixture.experts[3:]), table=table))

    def _mixture(self, kinds, seed):
        common = {"dtype": DTYPE, "device": self.device, "seed": seed}
        gate, up = normal(EXPERTS, 2 * INNER, HIDDEN, deviation=0.1, **common).chunk(2, 1)
        plain = gate, up, normal(EXPERTS, HIDDEN, INNER, deviation=0.1, **common)
        weights = [formats.quantize(one, kind) if kind else one for one, kind in zip(plain, kinds, strict=True)]
        biases = *normal(EXPERTS, 2 * INNER, **common).chunk(2, 1), normal(EXPERTS, HIDDEN, **common)
        return MoeLayer(Experts(*weights, Activation(), *biases), normal(EXPERTS, HIDDEN, **common), Routing(TOP_K))

    def input(self, tokens):
        return normal(tokens, HIDDEN, dtype=torch.float32, device=self.device, seed=int(self.generator.integers(999)))

    def run(self, x, mixtures):
        norm = Norm(torch.ones(HIDDEN, device=self.device), 1e-6)
        for mixture in mixtures:
            x = feed_forward(x, mixture, norm=norm, residual=x, dtype=DTYPE)
        return x

    def assert_same(self, tokens, layers=slice(None)):
        x = self.input(tokens)
        assert torch.equal(self.run(x, self.offloaded[layers]), self.run(x, self.resident[layers]))

    def random_pairs(self, count=8):
        offloaded = self.pool.offloaded()
        sides = [self.generator.permutation(np.flatnonzero(side))[:count] for side in (offloaded, ~offloaded)]
        return np.stack(sides, axis=1)


def check_through_swaps(twins, tokens):
    for _ in range(3):
        twins.assert_same(tokens)
        pairs = twins.random_pairs()
        twins.pool.swap(pairs)
        assert (twins.pool.offloaded()[pairs] == [False, True]).all()


@pytest.mark.parametrize(
    ("kinds", "tokens"),
    [
        *((PLAIN, tokens) for tokens in (1, 19, MANY)),
        (MIXED, 2),
        pytest.param(MIXED, 19, marks=pytest.mark.slow),
    ],
)
def test_no_place_changes_a_bit(device, launches, kinds, tokens):
    check_through_swaps(Twins(device, kinds), tokens)
    assert ("gather_experts" in launches) == (tokens == MANY)


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("tokens", [1, MANY])
def test_without_tensor_cores(device, tokens):
    check_through_swaps(Twins(device), tokens)


@pytest.mark.slow
@pytest.mark.restricted
def test_with_the_grouped_gemm(device, launches):
    Twins(device).assert_same(2 * MANY, slice(2))
    assert "grouped_gemm_down" in launches


def test_gathering_restores_packed_weights(device):
    twins = Twins(device, MIXED, on_host=LAYERS * EXPERTS - 1)
    for offloaded, resident in zip(twins.offloaded, twins.resident, strict=True):
        offloaded.table.gather()
        for one, other in zip(offloaded.experts[:3], resident.experts[:3], strict=True):
            assert all(map(torch.equal, formats.flatten(one)[:2], formats.flatten(other)[:2]))


@pytest.mark.parametrize("tokens", [1, 19])
def test_each_read_is_counted_where_it_went(device, tokens):
    twins = Twins(device)
    x, mixture = twins.input(tokens), twins.offloaded[1]
    twins.run(x, [mixture])
    ids, _ = choose(x @ mixture.router.float().T, mixture.routing)
    read = EXPERTS + ids.unique().cpu().numpy()
    expected = np.zeros((LAYERS * EXPERTS, 2), int)
    expected[read, twins.pool.offloaded()[read].astype(int)] = 1
    assert (twins.pool.reads.cpu().numpy() == expected).all()


def test_a_layer_is_sent_once_and_ahead_of_its_turn(device, monkeypatch):
    twins, sent, send = Twins(device), [], ExpertPrefetcher._send
    monkeypatch.setattr(ExpertPrefetcher, "_send", lambda self, index: sent.append(index) or send(self, index))
    for index, mixture in enumerate(twins.offloaded):
        mixture.table.gather()
        assert sent == list(range(min(index + 2, LAYERS)))


def test_records_sent_before_a_swap_are_not_used_after_it(device):
    twins = Twins(device)
    twins.offloaded[0].table.gather()
    twins.pool.swap(twins.random_pairs(20))
    twins.assert_same(MANY, slice(1, None))


@pytest.mark.parametrize("launched", [False, True])
def test_an_interrupted_swap_loses_nothing(device, monkeypatch, launched):
    twins = Twins(device)
    pairs, launch = twins.random_pairs(), jit.Kernel.launch

    def interrupted(*arguments, **options):
        if launched:
            launch(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(jit.Kernel, "launch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            twins.pool.swap(pairs)
    assert (twins.pool.offloaded()[pairs] == [not launched, launched]).all()
    twins.assert_same(MANY)


def test_slabs_waste_little_when_rounded_up_to_powers_of_two():
    generator = np.random.default_rng(0)
    for blobs, size in generator.integers([1, 1], [20_000, 3_000_000], (500, 2)).tolist():
        counts = list(slabs(blobs, 128 * size))
        pinned = sum(1 << (128 * size * count - 1).bit_length() for count in counts)
        assert sum(counts) == blobs
        assert pinned < (blobs + len(counts)) * 128 * size
        assert len(counts) <= blobs.bit_length() + 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 19, MANY])
def test_a_graph_stays_valid_when_experts_move(device, tokens):
    twins = Twins(device)
    assert all(twins.pool.blob(expert).is_pinned() for expert in np.flatnonzero(twins.pool.offloaded()))
    x, graph = twins.input(tokens), torch.cuda.CUDAGraph()
    twins.run(x, twins.offloaded)
    with torch.cuda.graph(graph):
        y = twins.run(x, twins.offloaded)
    expected, results = twins.run(x, twins.resident), []
    for _ in range(50):  # with no wait in between
        twins.pool.swap(twins.random_pairs())
        graph.replay()
        results += y.clone(), twins.run(x, twins.offloaded)
    assert all(torch.equal(result, expected) for result in results)
