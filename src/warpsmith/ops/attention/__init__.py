"""Attention, for the public functions and for the engine's layers.

api.py        `ws.attention` and `ws.mla_decode`, which check their arguments and build an `AttentionParams`
forward.py    the engine's layers: `rope_and_append`, and then an `AttentionParams` too
sparse/       the engine's layers of sparse attention
dispatch.py   runs an `AttentionParams` on what select.py chooses: decode/, prefill/ or reference.py
"""

from warpsmith.ops.attention.forward import (
    append_kv,
    append_latents,
    attend,
    attend_latent,
    check_head_dim,
    check_latent_dims,
    needs_spans,
)
from warpsmith.ops.attention.layer import Heads, LatentAttention, Rope, SelfAttention

__all__ = [
    "Heads",
    "LatentAttention",
    "Rope",
    "SelfAttention",
    "append_kv",
    "append_latents",
    "attend",
    "attend_latent",
    "check_head_dim",
    "check_latent_dims",
    "needs_spans",
]
