"""A hub id, a folder or a GGUF file, as one ModelSpec, named weights and a tokenizer. None of it is ever executed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from warpsmith.checkpoint.config import declares_head, family_of, read_sampling, read_spec
from warpsmith.checkpoint.file_weights import FindHead
from warpsmith.checkpoint.folder import CONFIG_FILE, Folder, find_model
from warpsmith.checkpoint.gguf import open_gguf
from warpsmith.checkpoint.load_plan import LoadPlan, QuantPlan, WeightDef, WeightName, WeightStore
from warpsmith.checkpoint.quant_config import MODELOPT_FILE, read_quant_config
from warpsmith.checkpoint.random_mixes import mix_named
from warpsmith.checkpoint.random_weights import RandomWeights
from warpsmith.checkpoint.safetensors import INDEX_FILE, open_weights, shard_names
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import (
    AttentionSpec,
    GatedDeltaNetSpec,
    HyperConnectionSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NgramSpec,
    RopeSpec,
    SparseAttentionSpec,
)
from warpsmith.checkpoint.tokenizer.base import TextStream, Tokenizer
from warpsmith.checkpoint.tokenizer.huggingface import TOKENIZER_FILES, read_tokenizer

__all__ = [
    "AttentionSpec",
    "Checkpoint",
    "GatedDeltaNetSpec",
    "HyperConnectionSpec",
    "LayerSpec",
    "LoadPlan",
    "MlaSpec",
    "MlpSpec",
    "ModelSpec",
    "MoeSpec",
    "NgramSpec",
    "QuantPlan",
    "RopeSpec",
    "SparseAttentionSpec",
    "TextStream",
    "Tokenizer",
    "WeightDef",
    "WeightName",
    "WeightStore",
    "open_checkpoint",
]

_GENERATION_FILE = "generation_config.json"


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    weights: WeightStore
    tokenizer: Tokenizer | None
    sampling: Mapping[str, float]
    find_head: FindHead = lambda: None


def open_checkpoint(
    model: str | os.PathLike[str], *, random_weights: bool | str = False, with_head: bool = False
) -> Checkpoint:
    """Fetch a model's files and map its tensors. `plan_load` matches them against the model.

    The small files come first, so that a model that cannot run is refused before its weights are downloaded.
    `random_weights` may name their formats, as `mix_named` reads them. `with_head` also fetches a GGUF model's
    `mtp-` file.
    """
    random = (
        RandomWeights(mix_named(random_weights) if isinstance(random_weights, str) else None)
        if random_weights
        else None
    )
    found = find_model(model, with_head)
    if not isinstance(found, Path):
        return _open_folder(found, random)
    spec, weights, tokenizer, sampling, find_head = open_gguf(found)
    return Checkpoint(spec, random or weights, tokenizer, sampling, lambda: (head := find_head()) and (random or head))


def _open_folder(folder: Folder, random: RandomWeights | None) -> Checkpoint:
    config = Settings.read(folder.path / CONFIG_FILE)
    spec = read_spec(config)
    folder.fetch([_GENERATION_FILE, MODELOPT_FILE, *TOKENIZER_FILES])
    generation = Settings.read(folder.path / _GENERATION_FILE, optional=True)
    sampling = read_sampling(generation)
    tokenizer = read_tokenizer(folder.path)
    ends = spec.end_tokens.union(generation.integers("eos_token_id"), tokenizer.end_tokens if tokenizer else ())
    spec = replace(spec, end_tokens=frozenset(token for token in ends if 0 <= token < spec.vocabulary))
    spec = replace(spec, suppressed_tokens=generation.integers("suppress_tokens"))
    if random:
        return Checkpoint(spec, random, tokenizer, sampling, lambda: random if declares_head(config) else None)

    quantization = read_quant_config(config, Settings.read(folder.path / MODELOPT_FILE, optional=True))
    folder.fetch([INDEX_FILE])
    folder.fetch(shard_names(folder.path))
    spec, weights, find_head = open_weights(folder.path, spec, family_of(config).tensor_names, quantization)
    return Checkpoint(spec, weights, tokenizer, sampling, find_head)
