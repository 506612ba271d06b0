"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's hybrid, with several residual streams, sparse attention and n-grams."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from warpsmith.checkpoint.codecs import Shape
from warpsmith.checkpoint.families import base, qwen, qwen3_next
from warpsmith.checkpoint.families.base import MAX_HEAD_DIM, Family, dense, dimension
from warpsmith.checkpoint.families.qwen3_next import QWEN35, zero_centered
from warpsmith.checkpoint.families.tensor_names import Names
from warpsmith.checkpoint.file_weights import FileTensor, Rows, TransformFor
from warpsmith.checkpoint.ngram_table import MAX_ROWS, SAFETENSORS_TABLE, fault_in_hash
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import (
    AttentionSpec,
    HyperConnectionSpec,
    LayerSpec,
    MixerSpec,
    NgramSpec,
    SparseAttentionSpec,
)
from warpsmith.errors import FileError

MAX_STREAMS = 16
MAX_NGRAM_SIZE, MAX_HEADS_PER_NGRAM, MAX_CONV_KERNEL = 8, 64, 16
GROUP_SIZES = 1, 2, 4, 8, 16, 32  # so that no group straddles two pages of the cache

# ---- config.json


def _qwen4(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), dense(config), hyper=_hyper_connection(config))


def _qwen4_moe(config: Settings, index: int) -> LayerSpec:
    moe = qwen.with_shared_expert(config, config.flag("norm_topk_prob"))
    return LayerSpec(_mixer(config, index), moe, hyper=_hyper_connection(config), ngrams=_ngrams(config, index))


def _hyper_connection(config: Settings) -> HyperConnectionSpec:
    return HyperConnectionSpec(config.integer("hc_count", least=2, most=MAX_STREAMS), dimension(config, "hc_lowrank"))


def _mixer(config: Settings, index: int) -> MixerSpec:
    if isinstance(kinds := config.get("layer_types"), list):  # transformers saves the name that it has given them
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
        config = replace(config, values={**config.values, "layer_types": kinds})
    by_rule = (index + 1) % config.integer("full_attention_interval", 4) == 0
    if base.is_full(config, index, "linear_attention", by_rule=by_rule):
        return _attention(config)
    sigmoid = config.choice("output_gate_type", {"silu": False, "sigmoid": True}, "silu")
    return replace(qwen3_next.delta_net(config), sigmoid_gate=sigmoid)


def _attention(config: Settings) -> AttentionSpec:
    config.integer("indexer_kv_heads", most=1)
    if config.flag("attention_bias"):
        raise config.error("attention_bias", "false: sparse attention has no biases")
    index_dim, rope_dim = dimension(config, "indexer_head_dim", MAX_HEAD_DIM), _rope_dim(config)
    if index_dim < rope_dim:
        raise config.error("indexer_head_dim", f"at least the {rope_dim} columns that RoPE rotates")
    if config.integer("indexer_compress_ratio") not in GROUP_SIZES:
        raise config.error("indexer_compress_ratio", f"one of {', '.join(map(str, GROUP_SIZES))}")
    group_size = base.divisor(config, "indexer_compress_ratio", "indexer_budget")
    return SparseAttentionSpec(
        **asdict(qwen3_next.gated_attention(config)),
        index_heads=config.integer("indexer_n_heads"),
        index_dim=index_dim,
        group_size=group_size,
        top_groups=config.integer("indexer_budget") // group_size,
    )


def _rope_dim(config: Settings) -> int:
    return 2 * len(qwen3_next.rope(config)[0].frequencies)


def _ngrams(config: Settings, index: int) -> NgramSpec | None:
    layers, count = sorted(config.integers("ple_layer_ids")), config.integer("num_hidden_layers")
    if layers and not 1 <= layers[0] <= layers[-1] <= count:
        raise config.error("ple_layer_ids", f"a list of numbers from 1 to {count}")
    if index + 1 not in layers:
        return None
    if isinstance(given := config.get(_GIVEN_NGRAMS), NgramSpec):
        return given
    size, place = config.integer("ngram_size", least=2, most=MAX_NGRAM_SIZE), layers.index(index + 1)
    heads = (size - 1) * config.integer("heads_per_ngram", most=MAX_HEADS_PER_NGRAM)
    width = config.integer("ple_embed_dim", config.integer("hidden_size"))
    if width % (8 * heads):
        raise config.error("ple_embed_dim", f"a multiple of 8 for each of the {heads} heads of the n-grams")
    primes = _primes_from(config.integer("ngram_vocab_size_base", most=MAX_ROWS // heads))
    sizes = tuple(itertools.islice(primes, place * heads, (place + 1) * heads))
    multiple = config.integer("make_ngram_vocab_size_divisible_by")
    if (rows := -(-sum(sizes) // multiple) * multiple) > MAX_ROWS:
        raise config.error("ngram_vocab_size_base", f"such that the table has at most {MAX_ROWS} rows")
    return NgramSpec(
        multipliers=_multipliers(config.integer("seed", least=0) + 10007 * place, size, config.integer("vocab_size")),
        head_sizes=sizes,
        head_offsets=tuple(itertools.accumulate(sizes[:-1], initial=0)),
        rows=rows,
        head_dim=width // heads,
        boundary=_boundary(config),
        conv_kernel=config.integer("ple_conv_kernel_size", most=MAX_CONV_KERNEL),
    )


def _boundary(config: Settings) -> int:
    """The first of the language model's own end tokens."""
    key = config.spelling("text_eos_token_id", "eos_token_id")
    if isinstance(tokens := config.get(key), list):
        config = replace(config, values={key: next(iter(tokens), None)})
    return config.integer(key, least=0)


def _primes_from(least: int) -> Iterator[int]:
    numbers = itertools.count(max(least, 2))
    return (number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))


def _multipliers(seed: int, count: int, vocabulary: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, less its first draw, whose product with any token fits 63 bits."""

    def draw(step: int) -> int:
        bits = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits ^ bits >> 31

    return tuple(2 * (draw(step) % ((2**63 - 1) // vocabulary // 2)) + 1 for step in range(2, count + 2))


_DEFAULTS = qwen3_next.DEFAULTS | {"hc_count": 4, "hc_lowrank": 320, "partial_rotary_factor": 1.0}
_INDEXER_DEFAULTS = {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "ple_conv_kernel_size": 4,
    "seed": 1234,
}

# ---- Tensor names


def _hyper_names(scope: str, module: str) -> Names:
    return {
        f"{scope}_norm": zero_centered(f"{module}.hc_norm.weight"),
        f"{scope}_down": [f"{module}.input_mix_weight_down.weight"],
        f"{scope}_up": [f"{module}.input_mix_weight_up.weight"],
        f"{scope}_inject": [f"{module}.block_inject_weight.weight"],
    }


def _gguf_hyper_names(scope: str, stem: str) -> Names:
    """Recent files join the two matrices that read the streams."""

    def joined(place: int) -> FileTensor:
        def rows(shape: Shape, spec: HyperConnectionSpec) -> Rows:
            return Rows.of(shape, (spec.rank, spec.streams), place)

        return FileTensor(f"{stem}_down_inject.weight", rows, spec="hyper")

    apart: Names = {f"{scope}_{part}": [f"{stem}_{part}.weight"] for part in ("norm", "down", "up", "inject")}
    if not stem.startswith("hc_"):  # only a block's has gates for an output
        return apart
    both = enumerate((f"{scope}_down", f"{scope}_inject"))
    return apart | {role: [*apart[role], joined(place)] for place, role in both}


def _index_part(place: int) -> TransformFor:
    return lambda shape, spec: Rows.of(shape, (spec.index_heads * spec.index_dim, spec.index_dim), place)


_NAMES: Names = {
    **qwen3_next.QWEN3_5_NAMES,
    **_hyper_names("mixer.pre", "attn_hyper_connection"),
    **_hyper_names("ffn.pre", "mlp_hyper_connection"),
    **_hyper_names("final", "{root}.hyper_connection_mixer"),
    **_hyper_names("mtp.final", "{root}.hyper_connection_mixer"),
    "indexer.query": [FileTensor("self_attn.indexer.index_qk_proj.weight", _index_part(0))],
    "indexer.key": [FileTensor("self_attn.indexer.index_qk_proj.weight", _index_part(1))],
    "indexer.query_norm": zero_centered("self_attn.indexer.q_layernorm.weight"),
    "indexer.key_norm": zero_centered("self_attn.indexer.k_layernorm.weight"),
    "ngrams.table": [SAFETENSORS_TABLE],
    "ngrams.key": ["ple.key_proj.weight"],
    "ngrams.value": ["ple.value_proj.weight"],
    **{f"ngrams.{part}_norm": zero_centered(f"ple.norm_{part}.weight") for part in ("query", "key", "conv")},
    "ngrams.convolution": [FileTensor("ple.conv1d.weight", qwen3_next.conv1d)],
}

_GGUF_TABLE = "per_layer_token_embd.weight"
_GGUF_NAMES: Names = {
    **QWEN35.tensor_names,
    **_gguf_hyper_names("mixer.pre", "hc_attn"),
    **_gguf_hyper_names("ffn.pre", "hc_ffn"),
    **_gguf_hyper_names("final", "output_hc"),
    **_gguf_hyper_names("mtp.final", "{root}.nextn.hc_head"),
    "indexer.query": ["indexer.q_proj.weight"],
    "indexer.key": ["indexer.k_proj.weight"],
    "indexer.query_norm": ["indexer.q_norm.weight"],
    "indexer.key_norm": ["indexer.k_norm.weight"],
    "ngrams.table": [FileTensor(_GGUF_TABLE, top_level=True)],
    "ngrams.key": ["ple_key.weight"],
    "ngrams.value": ["ple_value.weight"],
    **{f"ngrams.{part}_norm": [f"ple_norm_{part}.weight"] for part in ("query", "key", "conv")},
    "ngrams.convolution": ["ple_conv1d.weight"],
}

# ---- GGUF metadata

_GIVEN_NGRAMS = "ngrams"  # a GGUF file states its hash, where config.json has a recipe for it
_RATIOS, _NGRAM_LAYERS = "attention.compress_ratios", "ple.layers"
_GGUF_KEYS = {
    **QWEN35.keys,
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
}


def _from_gguf(config: Settings, metadata: Settings, tensors: Mapping[str, Shape]) -> dict[str, Any]:
    # DeltaNet's layers have 0. So do all layers, if the converter was given transformers' own name for the others.
    ratios = metadata.integers(_RATIOS) - {0} or {_INDEXER_DEFAULTS["indexer_compress_ratio"]}
    if len(ratios) != 1 or not ratios <= {*GROUP_SIZES}:
        raise metadata.error(_RATIOS, f"one of {', '.join(map(str, GROUP_SIZES))} in every layer that has an indexer")
    settings = {"indexer_compress_ratio": min(ratios), "indexer_kv_heads": 1, "output_gate_type": "sigmoid"}
    if layers := metadata.integers(_NGRAM_LAYERS):
        if len(layers) > 1 or not 0 <= min(layers) < config.integer("num_hidden_layers"):
            raise metadata.error(_NGRAM_LAYERS, "the number of one layer")
        settings |= {"ple_layer_ids": [min(layers) + 1], _GIVEN_NGRAMS: _ngrams_from_gguf(metadata, tensors)}
    return {**QWEN35.derive(config, metadata, tensors), **settings}


def _ngrams_from_gguf(metadata: Settings, tensors: Mapping[str, Shape]) -> NgramSpec:
    def numbers(key: str, count: int) -> tuple[int, ...]:
        values = metadata.get(key)
        if not isinstance(values, list) or len(values) < count or any(type(value) is not int for value in values):
            raise metadata.error(key, f"a list of {count} whole numbers")
        return tuple(values[:count])

    if _GGUF_TABLE not in tensors:
        raise FileError(f"{metadata.path} lacks {_GGUF_TABLE}, which its metadata calls for")
    size = metadata.integer("ple.ngram_size", least=2, most=MAX_NGRAM_SIZE)
    heads = (size - 1) * metadata.integer("ple.heads_per_ngram", most=MAX_HEADS_PER_NGRAM)
    spec = NgramSpec(
        multipliers=numbers("ple.layer_multipliers", size),
        head_sizes=numbers("ple.head_vocab_sizes", heads),
        head_offsets=numbers("ple.head_offsets", heads),
        rows=tensors[_GGUF_TABLE][0],
        head_dim=dimension(metadata, "embedding_length_per_layer_input"),
        boundary=metadata.integer("ple.eos_token_id", least=0),
        conv_kernel=metadata.integer("ple.conv_kernel", most=MAX_CONV_KERNEL),
    )
    if fault := fault_in_hash(spec):
        raise FileError(f"{metadata.path}: {fault}")
    return spec


FAMILIES = [
    Family(model_type, layer, defaults, qwen3_next.rope, tensor_names=_NAMES)
    for model_type, layer, defaults in (
        ("qwen4_text", _qwen4, _DEFAULTS | _INDEXER_DEFAULTS | {"indexer_n_heads": 16}),
        ("qwen4_moe_text", _qwen4_moe, _MOE_DEFAULTS | _INDEXER_DEFAULTS | {"indexer_n_heads": 4}),
        ("qwen4_exp_text", _qwen4_moe, _MOE_DEFAULTS),
    )
]
GGUF_ARCHITECTURES = [
    replace(
        QWEN35,
        name="qwen4exp",
        model_type="qwen4_exp_text",
        keys=_GGUF_KEYS,
        derive=_from_gguf,
        tensor_names=_GGUF_NAMES,
    )
]
