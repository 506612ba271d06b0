"""What a model is, in terms that belong to no family and no file format."""

from dataclasses import dataclass
from typing import Literal

import torch

ActivationName = Literal["silu", "gelu", "gelu_tanh"]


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


@dataclass(frozen=True)
class MixtureSpec:
    """Gated MLPs and their router. A dense MLP is one expert with no router."""

    inner: int
    experts: int = 1
    top_k: int = 1
    scoring: Literal["softmax", "sigmoid"] | None = None
    renormalize: bool = False
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mixtures: tuple[MixtureSpec, ...]  # side by side: each reads the same stream, and their outputs add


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
