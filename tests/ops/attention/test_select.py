"""Which kernel runs when, and in what tiles. The numerical tests do not ask."""

import pytest
import torch

from tests.ops.attention.calls import BF16, FP8
from warpsmith import jit
from warpsmith.ops.attention.params import MAX_HEAD_DIM, AttentionShape
from warpsmith.ops.attention.select import DecodeTraits, has_kernel, prefill_shared_bytes, select


class Card(jit.Gpu):
    def _load(self, variant):
        raise AssertionError("choosing compiles nothing")


# No tuning table has these names.
HOPPER = Card("Hopper", "hopper", 132, 227 << 10, 50 << 20, True, hopper=True)
AMPERE = Card("Ampere", "ampere", 108, 163 << 10, 40 << 20, False)
ADA = Card("Ada", "ada", 128, 99 << 10, 72 << 20, False)
RADEON = Card("Radeon", "radeon", 36, 64 << 10, 4 << 20, False, has_tensor_cores=False)


def shape(head_dim, q=BF16, kv=BF16, heads=(16, 2), **options):
    return AttentionShape(q, kv, *heads, head_dim, 512 if options.get("latent") else head_dim, 32, **options)


@pytest.mark.parametrize(
    ("gpu", "call", "kernel", "block_m", "block_n"),
    [
        (HOPPER, shape(64), "hopper_attention", 192, 128),
        (HOPPER, shape(128), "hopper_attention", 128, 128),
        (HOPPER, shape(256), "hopper_attention", 128, 64),
        (HOPPER, shape(512), "hopper_attention", 128, 32),
        (HOPPER, shape(128, kv=FP8), "hopper_attention", 128, 128),
        (HOPPER, shape(128, FP8, FP8), "hopper_attention", 192, 128),
        (HOPPER, shape(256, kv=FP8), "prefill_attention", 64, 64),
        (HOPPER, shape(512, kv=FP8), "prefill_attention", 128, 32),
        (AMPERE, shape(128), "prefill_attention", 128, 64),
        (AMPERE, shape(512), "prefill_attention", 64, 32),
        (ADA, shape(128), "prefill_attention", 128, 32),
        (ADA, shape(512), "prefill_attention", 64, 16),
        (ADA, shape(512, kv=FP8), "prefill_attention", 64, 16),
    ],
)
def test_a_prefill(gpu, call, kernel, block_m, block_n):
    config = select(gpu, call, None)
    assert (config.kernel, config.block_m, config.block_n) == (kernel, block_m, block_n)


@pytest.mark.parametrize(
    ("gpu", "call", "sequences", "max_splits", "last_block_merges", "smem_stages"),
    [
        (HOPPER, shape(128, fused_rope=True), 1, 32, True, 0),
        (HOPPER, shape(128, fused_rope=True), 256, 1, True, 0),
        (HOPPER, shape(512, fused_rope=True), 1, 66, False, 0),
        (HOPPER, shape(128), 1, 66, False, 0),
        (HOPPER, shape(576, heads=(16, 1), latent=True), 32, 8, False, 2),
        (HOPPER, shape(576, kv=FP8, heads=(16, 1), latent=True), 32, 8, False, 0),
        (ADA, shape(576, heads=(16, 1), latent=True), 32, 8, False, 0),
        (RADEON, shape(128, fused_rope=True), 4, 9, True, 0),
    ],
)
def test_a_decode_step(gpu, call, sequences, max_splits, last_block_merges, smem_stages):
    config = select(gpu, call, sequences)
    assert (config.kernel, config.max_splits, config.smem_stages) == ("decode_attention", max_splits, smem_stages)
    assert DecodeTraits.of(call).last_block_merges == last_block_merges


def test_only_a_prefill_needs_tensor_cores():
    assert [has_kernel(gpu, rows) for gpu in (ADA, RADEON) for rows in (1, None)] == [True, True, True, False]


@pytest.mark.parametrize("gpu", [HOPPER, AMPERE, ADA], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float16), (BF16, FP8), (FP8, FP8)], ids=str)
def test_every_head_that_is_accepted_has_tiles_that_fit(gpu, dtypes):
    for head_dim in range(16, MAX_HEAD_DIM + 1, 16):
        for head_dim_v in 16, head_dim, MAX_HEAD_DIM:
            call = AttentionShape(*dtypes, 16, 1, head_dim, head_dim_v)
            assert prefill_shared_bytes(call, select(gpu, call, None)) <= gpu.shared_bytes
            assert DecodeTraits.of(call).shared_bytes(select(gpu, call, 1)) <= gpu.shared_bytes
