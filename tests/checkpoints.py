"""Small random checkpoints of each family, written by transformers, which also gives their true logits."""

import copy
import json
import re

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 272  # 256 bytes, the special tokens, and padding that the tokenizer does not know
SPECIAL_TOKENS = ["<|end|>", "<|start|>", "<|turn|>"]
END_TOKEN = 0
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
    "pad_token_id": None,
}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
DENSE_HYBRID = {
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
HYBRID = {**QWEN_MOE, "shared_expert_intermediate_size": 64, **DENSE_HYBRID}
# Eight heads, so that a score of exactly 0 is rare: transformers breaks ties in no fixed way.
DENSE_QWEN4 = {
    **DENSE_HYBRID,
    "partial_rotary_factor": 0.25,
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 3}
DENSE_GEMMA = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 5,
    "final_logit_softcapping": 4.0,
}
FAMILIES = {
    "qwen3_moe": {**QWEN_MOE, "head_dim": 64, "norm_topk_prob": True},
    "qwen2_moe": {**QWEN_MOE, "shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "llama": {},
    "qwen3": {"head_dim": 64},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 5},
    "deepseek_v2": {**DEEPSEEK, "q_lora_rank": None},
    "deepseek_v3": {**DEEPSEEK, "q_lora_rank": 64, "n_group": 3, "topk_group": 2},
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "gemma4_text": {
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        **DENSE_GEMMA,
    },
}
# These are made of the same blocks as the families above, so only the tests of their own files take them.
RELATIVES = {
    "qwen3_5_text": DENSE_HYBRID,
    "gemma4_unified_text": DENSE_GEMMA,
    "glm4_moe_lite": {**DEEPSEEK, "q_lora_rank": 64, "qk_nope_head_dim": 48, "rms_norm_eps": 1e-6},
}
# These have tests of their own, for their streams, their indexer and their n-grams.
QWEN4 = dict.fromkeys(("qwen4_exp_text", "qwen4_moe_text"), HYBRID | DENSE_QWEN4 | NGRAMS) | {"qwen4_text": DENSE_QWEN4}
SETTINGS = FAMILIES | RELATIVES | QWEN4


def write_checkpoint(
    folder,
    family="qwen3_moe",
    *,
    dtype=torch.float32,
    tokenizer=True,
    fused=False,
    shard_size="1GB",
    **config,
):
    """Write a checkpoint into `folder` and return the folder. `config` overrides the family's settings.

    Every weight, bias and gain is random and large enough to move the logits. All are exact in BF16.
    """
    settings = transformers.AutoConfig.for_model(family, **copy.deepcopy(COMMON | SETTINGS[family] | config))
    model = transformers.AutoModelForCausalLM.from_config(settings)
    generator = torch.Generator().manual_seed(0)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    buffers = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
    for name, parameter in (*model.named_parameters(), *buffers.items()):
        values = torch.randn(parameter.shape, generator=generator)
        if re.search(r"(norm(_\w+)?\.weight|scale|layer_scalar)$", name):
            values = (1.0 if parameter.any() else 0.0) + 0.3 * values  # some gains are stored less one
        elif name.endswith("A_log"):
            values = values - 2  # a memory of several tokens
        elif name.endswith("bias"):
            values = 0.3 * values
        elif family == "gpt_oss" and "experts" in name:  # inputs come first, and some sums pass the activation's limit
            values = (3 if "gate_up" in name else 0.2) * values / parameter.shape[-2] ** 0.5
        elif "embed_tokens" not in name or settings.tie_word_embeddings:
            values = values / parameter.shape[-1] ** 0.5
        parameter.data.copy_(values.bfloat16())
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    if tokenizer:
        write_tokenizer(folder)
    return folder


def write_tokenizer(folder, **config):
    """One token a byte, so every character outside ASCII spans several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder


def reference_model(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def reference_logits(folder, token_ids, dtype=torch.float32):
    """transformers' logits, as float32 [len(token_ids), vocabulary]."""
    with torch.no_grad():
        return reference_model(folder, dtype)(torch.tensor([list(token_ids)])).logits[0].float()


def edit_json(path, *removed, **changed):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in removed} | changed))


def edit_tensors(folder, edit):
    """Rewrite a single-file checkpoint after `edit` has changed its dictionary of tensors."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})
