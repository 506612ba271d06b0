"""Sequences laid out in a paged cache, and what attending over them should give, worked out in FP64."""

from dataclasses import dataclass, replace

import torch

from warpsmith.ops.attention import Heads, Rope, SelfAttention, attend
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.norm import Norm

NO_PAGE = 2**30  # reading it would fault
FP8 = torch.float8_e4m3fn


def layer(device, heads, *, norm=None, rotated=None, interleaved=False, context=2048, sinks=False, **options):
    """`norm` is None, "head" or "whole"."""
    heads = Heads(*heads)
    generator = torch.Generator().manual_seed(0)
    angles = 6.3 * torch.rand(context, (rotated or heads.head_dim) // 2, generator=generator)
    rope = Rope(torch.stack([angles.cos(), angles.sin()], dim=-1).to(device), interleaved)

    def make_norm(count, epsilon):
        gains = heads.head_dim * (count if norm == "whole" else 1)
        return Norm((0.5 + torch.rand(gains, generator=generator)).to(device), epsilon) if norm else None

    norms = make_norm(heads.query, 0.25), make_norm(heads.key_value, 0.5)  # large enough to be missed
    sinks = torch.linspace(-1, 7, heads.query, device=device) if sinks else None
    scales = torch.linspace(0.007, 0.5, 2 * heads.key_value, device=device).view(2, -1)  # the first saturates
    return SelfAttention(heads, heads.head_dim**-0.5, rope, *norms, sinks=sinks, cache_scales=scales, **options)


def assert_cached(cache, exact):
    """`cache` holds `exact` rounded to its type, or beyond that type's range the nearest value that it has."""
    kind = torch.finfo(cache.dtype)
    rtol, atol = (kind.eps / 1.99, kind.smallest_normal * kind.eps) if cache.dtype == FP8 else (kind.eps, 0)
    wanted = exact.clamp(kind.min, kind.max)
    torch.testing.assert_close(cache.cpu().double(), wanted, rtol=max(rtol, 1e-5), atol=atol + 1e-5, equal_nan=True)


@dataclass
class Scene:
    """A step's arguments. Pages are shuffled, and every slot that no new token may see holds NaN."""

    qkv: torch.Tensor
    attention: SelfAttention
    keys: torch.Tensor
    values: torch.Tensor
    batch: ForwardBatch
    spans: list[Span]

    @classmethod
    def decode(cls, attention, positions, dtype=torch.bfloat16):
        scene = cls.prefill(attention, [(position, 1) for position in positions], dtype)
        scene.batch = ForwardBatch(scene.batch.positions, scene.batch.page_table)
        return scene

    @classmethod
    def prefill(cls, attention, spans, dtype=torch.bfloat16):
        heads, spans = attention.heads, [Span(*span) for span in spans]
        generator = torch.Generator().manual_seed(1)
        needed = [-(-span.stop // PAGE_TOKENS) for span in spans]
        pages = torch.randperm(sum(needed) + 1, generator=generator)[1:].split(needed)
        table = torch.full((len(spans), attention.rope.context // PAGE_TOKENS), NO_PAGE, dtype=torch.int32)
        cache = torch.full((2, sum(needed) + 1, heads.key_value, PAGE_TOKENS, heads.head_dim), torch.nan)
        for span, row, own in zip(spans, table, pages, strict=True):
            first = max(span.start + 1 - (attention.window or span.start + 1), 0)
            row[first // PAGE_TOKENS : len(own)] = own[first // PAGE_TOKENS :]
            past = torch.arange(first, max(span.start, first))
            for side in cache:
                rows = torch.randn(len(past), heads.key_value, heads.head_dim, generator=generator)
                side[own[past // PAGE_TOKENS], :, past % PAGE_TOKENS] = rows
        positions = torch.tensor([p for span in spans for p in range(span.start, span.stop)], dtype=torch.int32)
        qkv = 1.5 * torch.randn(len(positions), heads.total * heads.head_dim, generator=generator)
        device = attention.rope.table.device
        batch = ForwardBatch.of_spans(spans, table.to(device))
        return cls(qkv.to(device, dtype), attention, *cache.to(device, dtype), batch, spans)

    @classmethod
    def verify(cls, attention, spans, width, dtype=torch.bfloat16):
        """Each span is a last token and its drafts, padded to `width`."""
        scene = cls.prefill(attention, [(start, width) for start, _ in spans], dtype)
        rows = [start + row if row < count else -1 for start, count in spans for row in range(width)]
        scene.batch = ForwardBatch(scene.batch.positions.new_tensor(rows), scene.batch.page_table, width=width)
        return scene

    def as_in_a_graph(self, decodes):
        """The first sequences decode, and the host has no spans. An empty sequence and two padding rows follow."""
        batch, pad = self.batch, torch.nn.functional.pad
        bounds = batch.cu_seqlens_q[decodes:] - decodes
        table = pad(batch.page_table, (0, 0, 0, 1), value=NO_PAGE)
        batch = ForwardBatch(pad(batch.positions, (0, 2), value=-1), table, torch.cat([bounds, bounds[-1:]]))
        spans = [*self.spans, Span(-2, 2)]
        return replace(self, qkv=pad(self.qkv, (0, 0, 0, 2), value=1), batch=batch, spans=spans)

    def in_fp8(self):
        stored = torch.stack([self.keys, self.values]) / self.attention.cache_scales[:, None, :, None, None]
        keys, values = stored.clamp(-448, 448).to(FP8)
        return replace(self, keys=keys, values=values)

    def run(self, op=attend, **options):
        return op(self.qkv, self.attention, self.keys, self.values, self.batch, **options)

    def check(self, op=attend, **options):
        """Runs the step. The cache must gain the new rows and nothing else, and each head must be right."""
        expected_cache = self.expected_cache()
        output = self.run(op, **options)
        assert output.dtype == self.qkv.dtype
        for cache, wanted in zip((self.keys, self.values), expected_cache, strict=True):
            assert_cached(cache, wanted)
        # Queries, weights and the output are each rounded once, by up to half a unit.
        expected, unit = self.expected(), max(torch.finfo(output.dtype).eps, 1e-5)
        error = (output.cpu().double().view(expected.shape) - expected).norm(dim=-1)
        assert (error <= 2 * unit * expected.norm(dim=-1)).all(), (error / expected.norm(dim=-1)).max()
        return output

    def expected_cache(self):
        """This and `expected` take a token at a time, and share no code with the package."""
        attention, (key_scale, value_scale) = self.attention, self._scales()
        keys, values = self.keys.cpu().double(), self.values.cpu().double()
        value_norm = attention.value_epsilon and Norm(torch.ones(attention.heads.head_dim), attention.value_epsilon)
        for _, position, pages, (_, _, key, value) in self._tokens():
            slot = pages[position // PAGE_TOKENS], slice(None), position % PAGE_TOKENS
            keys[slot] = self._prepared(key, attention.key_norm, position) / key_scale
            values[slot] = self._prepared(value, value_norm, None) / value_scale
        return keys, values

    def expected(self):
        """The output, from what the cache now holds."""
        attention, heads, (key_scale, value_scale) = self.attention, self.attention.heads, self._scales()
        keys, values = self.keys.cpu().double(), self.values.cpu().double()
        output = torch.zeros(len(self.qkv), heads.query, heads.head_dim, dtype=torch.float64)
        sinks = torch.full([heads.query], -torch.inf) if attention.sinks is None else attention.sinks.cpu()
        for row, position, pages, (query, gate, _, _) in self._tokens():
            query = self._prepared(query, attention.query_norm, position).to(self.qkv.dtype).double()
            seen = torch.arange(position + 1)[-(attention.window or position + 1) :]
            slots = pages[seen // PAGE_TOKENS], slice(None), seen % PAGE_TOKENS
            scores = torch.einsum(
                "hgd,nhd->hgn", query.view(heads.key_value, -1, heads.head_dim), keys[slots] * key_scale
            )
            weights = torch.cat([scores * attention.scale, sinks.view(heads.key_value, -1, 1)], 2).softmax(2)
            output[row] = torch.einsum("hgn,nhd->hgd", weights[..., :-1], values[slots] * value_scale).flatten(0, 1)
            output[row] *= gate.sigmoid() if heads.gated else 1
        return output

    def _scales(self):
        return self.attention.cache_scales.cpu().double()[..., None] if self.keys.dtype == FP8 else (1, 1)

    def places(self):
        """Each row's position and pages."""
        tables = zip(self.spans, self.batch.page_table.cpu(), strict=True)
        pages = [own for span, own in tables for _ in range(span.length)]
        return list(zip(self.batch.positions.tolist(), pages, strict=True))

    def _tokens(self):
        heads = self.attention.heads
        for row, (x, (position, pages)) in enumerate(zip(self.qkv.cpu().double(), self.places(), strict=True)):
            queries, rest = x.tensor_split([heads.query * heads.head_dim * (1 + heads.gated)])
            queries, rest = (
                queries.view(heads.query, -1, heads.head_dim),
                rest.view(-1, heads.key_value, heads.head_dim),
            )
            if position >= 0:
                yield row, position, pages, (queries[:, 0], queries[:, -1], rest[0], rest[-1])

    def _prepared(self, x, norm, position):
        rope, clip = self.attention.rope, self.attention.clip or torch.inf
        if norm:
            runs = x.reshape(-1, len(norm.weight))
            runs = runs / (runs.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * norm.weight.cpu()
            x = runs.view(x.shape)
        x = x.clamp(-clip, clip)
        if position is not None:
            cos, sin = rope.table[position].cpu().T
            pair = torch.arange(len(cos))
            low, high = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + len(pair))
            x[:, low], x[:, high] = x[:, low] * cos - x[:, high] * sin, x[:, high] * cos + x[:, low] * sin
        return x


LAYERS = {
    "qwen3": {"heads": (16, 2, 128), "norm": "head"},
    "granite": {"heads": (4, 2, 64)},
    "olmoe": {"heads": (3, 3, 128), "norm": "whole", "clip": 1.25},
    "wide heads, partly turned": {"heads": (8, 1, 256), "norm": "head", "rotated": 64},
    "group of 16, interleaved": {"heads": (16, 1, 128), "interleaved": True, "rotated": 64},
    "group of 19, narrow heads": {"heads": (38, 2, 16), "norm": "whole"},
    "group of 7, ragged lines, window": {"heads": (7, 1, 72), "rotated": 20, "window": 21},
}

# Heads are (query, key_value, width, gated, values_from_keys).
LATER_LAYERS = {
    "gpt-oss": {"heads": (16, 2, 64), "sinks": True},
    "qwen3-next": {"heads": (8, 1, 256, True), "norm": "head", "rotated": 64},
    "gemma 4": {"heads": (8, 1, 512, False, True), "norm": "head", "value_epsilon": 0.75},
    "all at once": {"heads": (6, 2, 80, True, True), "norm": "whole", "value_epsilon": 0.1, "sinks": True},
}
