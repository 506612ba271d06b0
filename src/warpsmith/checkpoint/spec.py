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
    """Multi-head or grouped-query attention (GQA)."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what one norm of the queries or the keys spans
    clip: float | None = None
    window: int | None = None
    sinks: bool = False  # each head has a learned logit that joins its softmax and has no value
    gated: bool = False  # a head's query is followed by as many values, whose sigmoid multiplies its output
    value_norm: bool = False  # each head of values is normalised, with no weight
    keys_as_values: bool = False  # the values are the keys' projection, before its norm and RoPE


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(AttentionSpec):
    """Attention over the groups of neighbouring tokens that an indexer scores highest, and the unfinished group."""

    index_heads: int
    index_dim: int
    group_size: int  # the tokens that share one key of the indexer
    top_groups: int


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention: keys and values are linear in one cached latent, but for a shared RoPE key."""

    num_heads: int
    q_lora_rank: int | None  # if given, the queries pass through so many values and a norm
    kv_lora_rank: int
    qk_nope_dim: int
    qk_rope_dim: int
    v_head_dim: int
    scale: float
    norm_epsilon: float  # of the norms after the two low-rank projections
    bias: bool = False  # on those projections, and on the output


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """Gated DeltaNet: linear attention behind a short convolution, with a recurrent state in place of a KV cache."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel: int
    tiled: bool = False  # value heads take the key heads in turn, rather than neighbours sharing one
    sigmoid_gate: bool = False  # the output's gate is a sigmoid, and not SiLU

    @property
    def key_dim(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_dim(self) -> int:
        return self.num_value_heads * self.value_head_dim


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP."""

    intermediate: int
    bias: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """Routed experts, each a gated MLP, and perhaps a shared expert that every token takes."""

    intermediate: int
    experts: int
    top_k: int
    bias: bool = False
    router_bias: bool = False
    router_norm: bool = False  # the router has a norm of its own, whose output is divided by sqrt(hidden)

    # The options of `ws.route`.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False
    selection_bias: bool = False
    groups: int | None = None
    top_groups: int | None = None
    group_score: Literal["top2", "max"] = "top2"
    scale: float = 1.0
    expert_scales: bool = False  # each expert's routing weight is multiplied by a learned number

    shared: MlpSpec | None = None
    shared_gate: bool = False  # the sigmoid of one more projection multiplies the shared expert's output
    branch_norms: bool = False  # the shared expert has its own pre-norm, and both outputs are normalised before the sum


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Several residual streams. In place of a norm, each block has gates that mix them into its input."""

    streams: int
    rank: int  # of the projection that gives the gates


@dataclass(frozen=True)
class NgramSpec:
    """Embeddings of the n-grams that end at a token. Each head hashes one into its own range of a large table."""

    multipliers: tuple[int, ...]  # of the token and of each one before it, up to the longest n-gram
    head_sizes: tuple[int, ...]  # as many heads for 2-grams as for 3-grams, and so on
    head_offsets: tuple[int, ...]
    rows: int
    head_dim: int
    boundary: int  # the token that no n-gram reaches back past
    conv_kernel: int


MixerSpec = AttentionSpec | MlaSpec | GatedDeltaNetSpec
FfnSpec = MlpSpec | MoeSpec


@dataclass(frozen=True)
class LayerSpec:
    """Two blocks: one that mixes tokens, and then a feed-forward network. Each has a norm before it."""

    mixer: MixerSpec
    ffn: FfnSpec
    post_norms: bool = False  # each block's output is normalised too, before it is added to the residual stream
    stream_scale: bool = False  # a learned number multiplies the stream after the last post-norm
    hyper: HyperConnectionSpec | None = None  # the same in every layer of a model
    ngrams: NgramSpec | None = None  # they are added to the streams before the layer

    def __post_init__(self) -> None:
        branch_norms = isinstance(self.ffn, MoeSpec) and self.ffn.branch_norms
        assert self.post_norms or not (self.stream_scale or branch_norms), "the post-norm's kernel applies these"


@dataclass(frozen=True)
class ModelSpec:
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
    suppressed_tokens: frozenset[int] = frozenset()  # never to be generated, as Gemma 4 12B's ends of images and sound
    overflows_fp16: bool = False  # its activations outgrow FP16's range

    @property
    def state_width(self) -> int:
        """The values of a token's hidden state: all of its residual streams."""
        return self.hidden * (hyper.streams if (hyper := self.layers[0].hyper) else 1)
