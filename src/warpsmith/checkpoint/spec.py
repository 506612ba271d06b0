"""What a model is, in terms that belong to no family and no file format."""

from dataclasses import dataclass
from typing import Literal

import torch

ActivationName = Literal["silu", "gelu", "gelu_tanh", "swiglu_oai"]


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position embedding, with any context extension already applied."""

    frequencies: tuple[float, ...]  # radians a position, one for each rotated pair
    amplitude: float = 1.0  # multiplies both the cosine and the sine
    interleaved: bool = False  # a pair is two neighbours, rather than one value from each half


@dataclass(frozen=True)
class AttentionSpec:
    query_heads: int
    key_value_heads: int
    width: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip: float | None = None
    window: int | None = None
    sinks: bool = False  # each head has a learned logit that joins its softmax and has no value
    gated: bool = False  # a head's query is followed by as many values, whose sigmoid multiplies its output
    value_norm: bool = False  # of each head, with no gain
    keys_as_values: bool = False  # the values are the keys' projection, before its norm and RoPE


@dataclass(frozen=True)
class LatentSpec:
    """Attention whose keys and values are linear in one cached latent, but for a rotated key that all heads share."""

    heads: int
    query_rank: int | None  # queries pass through so many values and a norm, if any
    rank: int
    plain_width: int  # of a query or key, before its rotated part
    rotated_width: int
    value_width: int
    scale: float
    norm_epsilon: float
    bias: bool = False  # on the projections to the two ranks, and on the output


@dataclass(frozen=True)
class DeltaSpec:
    """Gated DeltaNet: linear attention behind a short convolution, with a state in place of a cache."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    tiled: bool = False  # value heads take the key heads in turn, rather than neighbours sharing one

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.value_heads * self.value_width


@dataclass(frozen=True)
class MixtureSpec:
    """Gated MLPs and their router. A dense MLP is one expert with no router."""

    inner: int
    experts: int = 1
    top_k: int = 1
    scoring: Literal["softmax", "sigmoid"] | None = None
    renormalize: bool = False
    bias: bool = False
    router_bias: bool = False
    selection_bias: bool = False  # this and the rest are the options of `route`
    groups: int | None = None
    top_groups: int | None = None
    group_score: Literal["top2", "max"] = "top2"
    scale: float = 1.0


@dataclass(frozen=True)
class LayerSpec:
    """A `sandwiched` layer is Gemma's: attention, each mixture and their sum have a norm after them.

    Each mixture and router then has its own norm before it too, each expert a scale, and the stream one at the end.
    """

    attention: AttentionSpec | LatentSpec | DeltaSpec
    mixtures: tuple[MixtureSpec, ...]  # side by side: each reads the same stream, and their outputs add
    sandwiched: bool = False


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocabulary: int
    hidden: int
    context: int  # the longest sequence that the model was made for
    dtype: torch.dtype | None  # as stored; a GGUF file does not say what the model was trained in
    layers: tuple[LayerSpec, ...]
    rope: RopeSpec
    activation: ActivationName
    norm_epsilon: float
    tied: bool  # the embedding is also the output head
    end_tokens: frozenset[int]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    window_rope: RopeSpec | None = None  # of the layers with a window, if they have their own
    overflows_fp16: bool = False  # its activations outgrow FP16's range
