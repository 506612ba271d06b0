"""A safetensors checkpoint as a GGUF file, by llama.cpp's conventions and with the `gguf` package's names."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.formats.blocks import HALVES_AT, decoded, random_bytes
from tests.gguf_families import CONVERSIONS

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "qwen3_next": "qwen3next",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen4_exp_text": "qwen4exp",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "glm4_moe_lite": "deepseek2",
}
NAMED_LIKE = {"qwen4exp": "qwen35moe"}  # which the package does not know yet
PERMUTED = ("llama", "granitemoe")
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length attention.value_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
WIDE = "ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"  # lists of 64 bits
# What a GGUF file cannot say, since llama.cpp fixes it for the architecture.
EXPRESSIBLE = {"olmoe": {"clip_qkv": None, "num_key_value_heads": 4}, "qwen2_moe": {"num_key_value_heads": 4}}


@dataclass
class Model:
    """What a file will hold, for a test to change first. A tensor is an array, or (bytes, the name of a type)."""

    architecture: str
    metadata: dict
    tensors: dict

    def write(self, path, *, alignment=None, **options):
        """`options` go to the writer. Returns the file, or its first part."""
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            writer.add_key_value(
                key, value, _value_type(value), gguf.GGUFValueType.UINT64 if key.endswith(WIDE) else None
            )
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def quantized(self, format_of):
        """Two models of the same values: with each tensor that `format_of` names in that type, and in F32."""
        packed, exact = dict(self.tensors), dict(self.tensors)
        for seed, (name, values) in enumerate(self.tensors.items()):
            if format := format_of(name):
                data = _encode(values, format, seed)
                packed[name] = data, format
                exact[name] = gguf.dequantize(data, gguf.GGMLQuantizationType[format])
        return Model(self.architecture, self.metadata, packed), Model(self.architecture, self.metadata, exact)


def convert(folder, **options):
    """With `early`, as the converter first wrote the architecture."""
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    settings = {to: config[key] for key, names in KEYS.items() for to in names.split() if config.get(key)}
    stored = load_file(folder / "model.safetensors")
    weights = {name.replace(".language_model", ""): weight for name, weight in stored.items()}
    if architecture in CONVERSIONS:
        CONVERSIONS[architecture](config, weights, settings, **options)
    tensors = _tensors(weights, architecture, config)

    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(rope, config["head_dim"])
    elif rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return Model(architecture, metadata | tokenizer_metadata(folder, config["vocab_size"]), tensors)


def _tensors(weights, architecture, config):
    [code] = (
        code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == NAMED_LIKE.get(architecture, architecture)
    )
    names, stacks = gguf.get_tensor_name_map(code, config["num_hidden_layers"] + 1), defaultdict(dict)
    for name in list(weights):
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            stack = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", match[1] + match[3])  # Mixtral's
            stacks[stack][int(match[2])] = weights.pop(name)
    weights |= {name: torch.stack([parts[index] for index in sorted(parts)]) for name, parts in stacks.items()}

    tensors = {}
    for name, weight in weights.items():
        if name.endswith("input_linear.weight"):
            for role, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight"] = half
            continue
        if architecture in PERMUTED and (match := re.search(r"([qk])_proj", name)):
            heads = config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
            weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[own or name] = weight[0] if "shared_expert_gate" in name else weight
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def _llama3_divisors(rope, width):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def tokenizer_metadata(folder, size):
    if not (folder / "tokenizer.json").exists():
        return {"tokenizer.ggml.model": "none"}
    backend, config = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("", "_config"))
    special = {token["content"]: token["id"] for token in backend["added_tokens"]}
    texts = {index: text for text, index in (backend["model"]["vocab"] | special).items()}
    kinds = {
        index: gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL for index, text in texts.items()
    }
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in backend["model"]["merges"]]
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [texts.get(index, f"[PAD{index}]") for index in range(size)],
        "token_type": [int(kinds.get(index, gguf.TokenType.UNUSED)) for index in range(size)],
        "merges": merges or ["never met"],  # the writer refuses an empty array
        "bos_token_id": special[config["bos_token"]],
        "eos_token_id": special[config["eos_token"]],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return metadata | {"tokenizer.chat_template": config["chat_template"]}


def _encode(values, format, seed):
    """The package has no encoder for some types. Those get random codes, at the size of the values."""
    try:
        return gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)
    except NotImplementedError:
        blocks, size = random_bytes(format, values.shape, seed), 1.0
    places = HALVES_AT.get(format, (0,))
    for _ in range(2):  # the second time at the right size
        for at in places:
            blocks[..., at : at + 2] = np.array([size], np.float16).view(np.uint8)
        if format in ("Q4_K", "Q5_K"):  # minima that centre the values
            blocks[..., 2:4] = np.array([size * (7.5 if format == "Q4_K" else 15.5)], np.float16).view(np.uint8)
        size *= values.std() / decoded(format, blocks)[1].std().item()
    return decoded(format, blocks)[0].numpy()


def _value_type(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
