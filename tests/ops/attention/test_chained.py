import pytest
import torch

from warpsmith.ops.attention import PAGE_TOKENS, Batch, Heads, Rope, SelfAttention, Span, attend, reference


@pytest.mark.parametrize(("start", "window"), [(0, None), (27, 4), (890, None)])
def test_a_chain_attends_and_caches_as_a_prefill_does(device, start, window):
    generator, heads, count, pages = torch.Generator().manual_seed(start), Heads(4, 2, 64), 9, 29
    angles = torch.rand(pages * PAGE_TOKENS, 32, generator=generator) * 6
    rope = torch.stack([angles.cos(), angles.sin()], 2)
    qkv = torch.randn(count, heads.total, 64, generator=generator)
    qkv[:, :6] *= 2  # so that the new keys draw most of the attention, however many old ones there are
    qkv = qkv.flatten(1).bfloat16()
    cache = (0.3 * torch.randn(2, pages, 2, PAGE_TOKENS, 64, generator=generator)).bfloat16()
    table = torch.randperm(pages, generator=generator).int()[None]
    positions = torch.arange(start, start + count, dtype=torch.int32)

    ours = cache.to(device, copy=True)
    prefill = Batch(positions, table, (Span(start, count),))
    expected = reference.attend(qkv, SelfAttention(heads, 0.125, Rope(rope), window=window), *cache, prefill)

    rows = [count - 1, *reversed(range(count))]  # one twice, and none after the rows whose keys it needs
    chain = Batch(positions[rows].to(device), table.repeat(len(rows), 1).to(device), chained=True)
    attention = SelfAttention(heads, 0.125, Rope(rope.to(device)), window=window)
    output = attend(qkv[rows].to(device), attention, *ours, chain).cpu()

    errors = (output.float() - expected[rows].float()).norm(dim=1) / expected[rows].float().norm(dim=1)
    assert errors.max() < 2**-6
    torch.testing.assert_close(ours.cpu(), cache)
