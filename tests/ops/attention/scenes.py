"""Sequences laid out in a paged cache, and what attending over them should give, worked out in FP64."""

from dataclasses import dataclass

import torch

from warpsmith.ops.attention import PAGE_TOKENS, Batch, Heads, Rope, SelfAttention, Span, attend
from warpsmith.ops.norm import Norm

NO_PAGE = 2**30  # reading it would fault


def layer(device, heads, *, norm=None, rotated=None, interleaved=False, context=2048, **options):
    """`norm` is None, "head" or "whole"."""
    heads = Heads(*heads)
    generator = torch.Generator().manual_seed(0)
    angles = 6.3 * torch.rand(context, (rotated or heads.width) // 2, generator=generator)
    rope = Rope(torch.stack([angles.cos(), angles.sin()], dim=-1).to(device), interleaved)

    def make_norm(count, epsilon):
        gains = heads.width * (count if norm == "whole" else 1)
        return Norm((0.5 + torch.rand(gains, generator=generator)).to(device), epsilon) if norm else None

    norms = make_norm(heads.query, 0.25), make_norm(heads.key_value, 0.5)  # large enough to be missed
    return SelfAttention(heads, heads.width**-0.5, rope, *norms, **options)


@dataclass
class Scene:
    """A step's arguments. Pages are shuffled, and every slot that no new token may see holds NaN."""

    qkv: torch.Tensor
    attention: SelfAttention
    keys: torch.Tensor
    values: torch.Tensor
    batch: Batch
    spans: list[Span]

    @classmethod
    def decode(cls, attention, positions, dtype=torch.bfloat16):
        scene = cls.prefill(attention, [(position, 1) for position in positions], dtype)
        scene.batch = Batch(scene.batch.positions, scene.batch.page_table)
        return scene

    @classmethod
    def prefill(cls, attention, spans, dtype=torch.bfloat16):
        heads, spans = attention.heads, [Span(*span) for span in spans]
        generator = torch.Generator().manual_seed(1)
        needed = [-(-span.stop // PAGE_TOKENS) for span in spans]
        pages = torch.randperm(sum(needed) + 1, generator=generator)[1:].split(needed)
        table = torch.full((len(spans), attention.rope.context // PAGE_TOKENS), NO_PAGE, dtype=torch.int32)
        cache = torch.full((2, sum(needed) + 1, heads.key_value, PAGE_TOKENS, heads.width), torch.nan)
        for span, row, own in zip(spans, table, pages, strict=True):
            first = max(span.start + 1 - (attention.window or span.start + 1), 0)
            row[first // PAGE_TOKENS : len(own)] = own[first // PAGE_TOKENS :]
            past = torch.arange(first, max(span.start, first))
            for side in cache:
                rows = torch.randn(len(past), heads.key_value, heads.width, generator=generator)
                side[own[past // PAGE_TOKENS], :, past % PAGE_TOKENS] = rows
        positions = torch.tensor([p for span in spans for p in range(span.start, span.stop)], dtype=torch.int32)
        qkv = 1.5 * torch.randn(len(positions), heads.total * heads.width, generator=generator)
        device = attention.rope.table.device
        batch = Batch(positions.to(device), table.to(device), tuple(spans))
        return cls(qkv.to(device, dtype), attention, *cache.to(device, dtype), batch, spans)

    def run(self, op=attend, **options):
        return op(self.qkv, self.attention, self.keys, self.values, self.batch, **options)

    def check(self, op=attend, **options):
        """Runs the step. The cache must gain the new rows and nothing else, and each head must be right."""
        expected, *expected_cache = self.expected()
        output = self.run(op, **options)
        assert output.dtype == self.qkv.dtype
        unit = max(torch.finfo(output.dtype).eps, 1e-5)
        for cache, wanted in zip((self.keys, self.values), expected_cache, strict=True):
            torch.testing.assert_close(cache.cpu().double(), wanted, rtol=unit, atol=1e-5, equal_nan=True)
        # Queries, keys, weights and the output are each rounded once, by up to half a unit.
        error = (output.cpu().double().view(expected.shape) - expected).norm(dim=-1)
        assert (error <= 2 * unit * expected.norm(dim=-1)).all(), (error / expected.norm(dim=-1)).max()
        return output

    def expected(self):
        """A token at a time, sharing no code with the package."""
        attention, heads = self.attention, self.attention.heads
        keys, values = self.keys.cpu().double(), self.values.cpu().double()
        output = torch.zeros(len(self.qkv), heads.query, heads.width, dtype=torch.float64)
        tables = zip(self.spans, self.batch.page_table.cpu(), strict=True)
        tokens = [(p, pages) for span, pages in tables for p in range(span.start, span.stop)]
        for row, out, (position, pages) in zip(self.qkv.cpu().double(), output, tokens, strict=True):
            if position < 0:
                continue
            query, key, value = row.view(-1, heads.width).split([heads.query, *[heads.key_value] * 2])
            slot = pages[position // PAGE_TOKENS], slice(None), position % PAGE_TOKENS
            query = self._prepared(query, attention.query_norm, position)
            keys[slot] = self._prepared(key, attention.key_norm, position)
            values[slot] = self._prepared(value, None, None)
            seen = torch.arange(position + 1)[-(attention.window or position + 1) :]
            slots = pages[seen // PAGE_TOKENS], slice(None), seen % PAGE_TOKENS
            scores = torch.einsum("hgd,nhd->hgn", query.view(heads.key_value, -1, heads.width), keys[slots])
            weights = (scores * attention.scale).softmax(-1)
            out.copy_(torch.einsum("hgn,nhd->hgd", weights, values[slots]).flatten(0, 1))
        return output, keys, values

    def _prepared(self, x, norm, position):
        rope, clip = self.attention.rope, self.attention.clip or torch.inf
        if norm:
            runs = x.reshape(-1, len(norm.gain))
            runs = runs / (runs.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * norm.gain.cpu()
            x = runs.view(x.shape)
        x = x.clamp(-clip, clip)
        if position is not None:
            cos, sin = rope.table[position].cpu().T
            pair = torch.arange(len(cos))
            low, high = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + len(pair))
            x[:, low], x[:, high] = x[:, low] * cos - x[:, high] * sin, x[:, high] * cos + x[:, low] * sin
        return x.to(self.qkv.dtype).double()


LAYERS = {
    "qwen3": {"heads": (16, 2, 128), "norm": "head"},
    "granite": {"heads": (4, 2, 64)},
    "olmoe": {"heads": (3, 3, 128), "norm": "whole", "clip": 1.25},
    "wide heads, partly turned": {"heads": (8, 1, 256), "norm": "head", "rotated": 64},
    "group of 16, interleaved": {"heads": (16, 1, 128), "interleaved": True, "rotated": 64},
    "group of 19, narrow heads": {"heads": (38, 2, 16), "norm": "whole"},
    "group of 7, ragged lines, window": {"heads": (7, 1, 72), "rotated": 20, "window": 21},
}
