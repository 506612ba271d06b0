"""Small random checkpoints of each family, written by transformers, which also gives their true logits."""

import json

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
}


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
    settings = transformers.AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family], **config})
    model = transformers.AutoModelForCausalLM.from_config(settings)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith("norm.weight"):
            values = 1 + 0.3 * values
        elif name.endswith("bias"):
            values = 0.3 * values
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
