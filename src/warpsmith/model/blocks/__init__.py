"""The blocks that layers are made of. Each file has one kind of body: its weights, its cache and its forward pass."""

from warpsmith.checkpoint import AttentionSpec, GatedDeltaNetSpec, MlaSpec, MlpSpec, MoeSpec, SparseAttentionSpec
from warpsmith.model.blocks.attention import Attention
from warpsmith.model.blocks.block import Block, Body, Mixer
from warpsmith.model.blocks.gated_delta_net import GatedDeltaNet
from warpsmith.model.blocks.mla import Mla
from warpsmith.model.blocks.mlp import Mlp
from warpsmith.model.blocks.moe import Moe
from warpsmith.model.blocks.sparse_attention import SparseAttention

# The body that each type of spec describes.
MIXERS: dict[type, type[Mixer]] = {
    AttentionSpec: Attention,
    SparseAttentionSpec: SparseAttention,
    MlaSpec: Mla,
    GatedDeltaNetSpec: GatedDeltaNet,
}
FFNS: dict[type, type[Body]] = {MlpSpec: Mlp, MoeSpec: Moe}

__all__ = [
    "FFNS",
    "MIXERS",
    "Attention",
    "Block",
    "Body",
    "GatedDeltaNet",
    "Mixer",
    "Mla",
    "Mlp",
    "Moe",
    "SparseAttention",
]
