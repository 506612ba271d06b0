"""Steps of latent attention, and what they should give with every head's keys and values expanded, in FP64."""

from dataclasses import dataclass
from functools import partial

import torch

from tests.ops.attention.scenes import Scene, assert_cached, layer
from tests.ops.compare import assert_rows_close, exact_norm, normal
from warpsmith.ops.attention import LatentAttention, attend_latent
from warpsmith.ops.batch import PAGE_TOKENS
from warpsmith.ops.norm import Norm


def latent_layer(device, heads, rank, rotated, plain, value, *, interleaved=True, dtype=torch.bfloat16):
    rope = layer(device, (1, 1, rotated), interleaved=interleaved).rope
    norm = Norm(torch.linspace(0.5, 1.5, rank, device=device), 0.25)
    key_up = normal(heads, rank, plain, deviation=rank**-0.5, dtype=dtype).to(device)
    value_up = normal(heads, value, rank, deviation=rank**-0.5, dtype=dtype, seed=1).to(device)
    return LatentAttention((plain + rotated) ** -0.5, rope, norm, key_up, value_up)


@dataclass
class LatentScene:
    attention: LatentAttention
    query: torch.Tensor
    latent: torch.Tensor
    cache: torch.Tensor
    layout: Scene  # of one head, as wide as a row of the cache

    @classmethod
    def of(cls, attention, step, cache_dtype=None, width=None):
        """`step` holds the positions of a decode step, or the spans of a prefill or of drafts padded to `width`."""
        rope, dtype, device = attention.rope, attention.key_up.dtype, attention.key_up.device
        widths = [attention.heads * (attention.key_up.shape[2] + rope.dim), attention.kv_lora_rank + rope.dim]
        make = Scene.prefill if isinstance(step[0], tuple) else Scene.decode
        make = partial(Scene.verify, width=width) if width else make
        layout = make(layer(device, (1, 1, widths[1])), step, dtype=dtype)
        query, latent = normal(len(layout.qkv), sum(widths), dtype=dtype).to(device).split(widths, 1)
        return cls(attention, query, latent, layout.keys[:, 0].to(cache_dtype or dtype), layout)

    def check(self):
        attention, rank, cache = self.attention, self.attention.kv_lora_rank, self.cache.cpu().double()
        tokens = [(row, position, pages) for row, (position, pages) in enumerate(self.layout.places()) if position >= 0]
        norm = Norm(attention.latent_norm.weight.cpu(), attention.latent_norm.epsilon)
        for row, position, pages in tokens:
            latent, key = self.latent[row].cpu().double().tensor_split([rank])
            new = torch.cat([exact_norm(latent, norm), self._turned(key, position)])
            cache[pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = new

        output = attend_latent(self.query, self.latent, attention, self.cache, self.layout.batch)
        assert_cached(self.cache, cache)

        cache, key_up, value_up = (x.cpu().double() for x in (self.cache, attention.key_up, attention.value_up))
        expected = torch.zeros(len(output), *value_up.shape[:2], dtype=torch.float64)
        for row, position, pages in tokens:
            seen = torch.arange(position + 1)
            latents, keys = cache[pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS].tensor_split([rank], 1)
            plain, turning = self.query[row].cpu().double().view(len(key_up), -1).tensor_split([key_up.shape[2]], 1)
            scores = (latents @ key_up @ plain[..., None])[..., 0] + self._turned(turning, position) @ keys.T
            expected[row] = ((scores * attention.scale).softmax(1)[:, None] @ (latents @ value_up.mT))[:, 0]
        # Queries or keys, weights, mixed latents or values, and the output are each rounded.
        assert_rows_close(output.view(expected.shape), expected, roundings=4)
        return output

    def _turned(self, x, position):
        rope, x = self.attention.rope, x.clone()
        cos, sin = rope.table[position].cpu().T
        low, high = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, -1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        return x
