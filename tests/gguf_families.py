"""What llama.cpp's converter does for particular architectures. Each function edits the weights and the settings."""

import torch


def gpt_oss(config, weights, settings):
    settings["attention.sliding_window"] = config["sliding_window"]
    settings["expert_feed_forward_length"] = config["intermediate_size"]
    for stem in stems(weights, "sinks"):
        weights[f"{stem}sinks.weight"] = weights.pop(f"{stem}sinks")
    for stem in stems(weights, "gate_up_proj"):
        both, biases = weights.pop(f"{stem}gate_up_proj").mT, weights.pop(f"{stem}gate_up_proj_bias")
        for first, role in enumerate(("gate", "up")):
            weights |= {f"{stem}{role}_proj.weight": both[:, first::2], f"{stem}{role}_proj.bias": biases[:, first::2]}
        weights[f"{stem}down_proj.weight"] = weights.pop(f"{stem}down_proj").mT
        weights[f"{stem}down_proj.bias"] = weights.pop(f"{stem}down_proj_bias")


def deepseek(config, weights, settings, early=False):
    plain, rotated, rank = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["kv_lora_rank"]
    widths = {"attention.key_length": plain + rotated, "attention.value_length": config["v_head_dim"]}
    settings |= {
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "attention.kv_lora_rank": rank,
        "rope.dimension_count": rotated,
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
    }
    if config["model_type"] != "deepseek_v2":
        settings["expert_gating_func"] = 2
    if config["n_group"]:
        settings |= {"expert_group_count": config["n_group"], "expert_group_used_count": config["topk_group"]}
    if sharpening := config["rope_parameters"].get("mscale_all_dim"):
        settings["rope.scaling.yarn_log_multiplier"] = 0.1 * sharpening
    for stem in stems(weights, "e_score_correction_bias"):
        weights[f"{stem}e_score_correction.bias"] = weights.pop(f"{stem}e_score_correction_bias")
    if early:
        settings |= widths
        return
    settings |= {f"{key}_mla": width for key, width in widths.items()}
    settings |= {"attention.head_count_kv": 1, "attention.key_length": rank + rotated, "attention.value_length": rank}
    for stem in stems(weights, "kv_b_proj.weight"):
        heads = weights.pop(f"{stem}kv_b_proj.weight").unflatten(0, (config["num_attention_heads"], -1))
        weights |= {f"{stem}k_b_proj.weight": heads[:, :plain].mT, f"{stem}v_b_proj.weight": heads[:, plain:]}


def hybrid(config, weights, settings, early=False):
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_width, value_width = config["linear_key_head_dim"], config["linear_value_head_dim"]
    rotated = int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])
    settings |= {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": key_width,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_width,
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
        "rope.dimension_count": rotated,
    }
    for name in weights:
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weights[name] += 1
    for stem in stems(weights, "A_log"):
        weights[f"{stem}A_log"] = -weights[f"{stem}A_log"].exp()
        weights[f"{stem}dt_proj.bias"] = weights.pop(f"{stem}dt_bias")
        weights[f"{stem}conv1d.weight"] = weights[f"{stem}conv1d.weight"][:, 0]
        if config["model_type"] != "qwen3_next":
            settings["rope.dimension_sections"] = [*(len(range(axis, rotated // 2, 3)) for axis in range(3)), 0]
            _tile(weights, stem, key_heads, value_heads, 2 * key_heads * key_width)
        elif not early:
            sizes = [key_width] * 2 + [value_heads // key_heads * value_width] * 2
            groups = weights.pop(f"{stem}in_proj_qkvz.weight").unflatten(0, (key_heads, -1))
            *qkv, z = (part.flatten(0, 1) for part in groups.split(sizes, 1))
            block = f"blk.{stem.split('.')[2]}"
            weights |= {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": z}


def _tile(weights, stem, key_heads, value_heads, keys):
    def tiled(rows):
        return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    for name in ("in_proj_z.weight", "in_proj_b.weight", "in_proj_a.weight", "A_log", "dt_proj.bias"):
        weights[stem + name] = tiled(weights[stem + name])
    for name in ("in_proj_qkv.weight", "conv1d.weight"):
        weights[stem + name][keys:] = tiled(weights[stem + name][keys:])
    weights[f"{stem}out_proj.weight"] = tiled(weights[f"{stem}out_proj.weight"].T).T


def qwen4(config, weights, settings, early=False):
    """It names the tensors that Qwen3.5 lacks. Early files have a hyper-connection's `down` and `inject` apart."""
    config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    hybrid(config, weights, settings)
    settings |= {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [config["indexer_compress_ratio"] * ("full" in x) for x in config["layer_types"]],
    }
    for stem in stems(weights, "hc_norm.weight"):
        own = "output_hc" if "mixer" in stem else f"blk.{stem.split('.')[2]}.hc_{'attn' if 'attn' in stem else 'ffn'}"
        own = stem[:-1] if "nextn" in stem else own
        theirs = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
        parts = {part: weights.pop(f"{stem}{name}.weight") for part, name in theirs.items()}
        if (inject := weights.pop(f"{stem}block_inject_weight.weight", None)) is not None:
            parts |= {"inject": inject} if early else {"down_inject": torch.cat([parts.pop("down"), inject])}
        weights |= {f"{own}_{part}.weight": weight for part, weight in parts.items()}
    for stem in stems(weights, "index_qk_proj.weight"):
        own, both = f"blk.{stem.split('.')[2]}.indexer", weights.pop(f"{stem}index_qk_proj.weight")
        for role, rows in zip("qk", both.tensor_split([-config["indexer_head_dim"]]), strict=True):
            weights[f"{own}.{role}_proj.weight"] = rows
            weights[f"{own}.{role}_norm.weight"] = weights.pop(f"{stem}{role}_layernorm.weight")
    for stem in stems(weights, "norm_conv.weight"):
        _ngrams(config, weights, settings, stem)


def _ngrams(config, weights, settings, stem):
    layer, shards = int(stem.split(".")[2]), range(config["split_ngram_parts"])
    table = torch.cat([weights.pop(f"{stem}ple_embedding.ngram_embedding.shard_{index}.weight") for index in shards])
    settings |= {
        "ple.layers": [layer],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.layer_multipliers": weights.pop(f"{stem}ple_embedding.layer_multipliers").tolist(),
        "ple.head_offsets": weights.pop(f"{stem}ple_embedding.ngram_heads_offsets").tolist(),
        "ple.head_vocab_sizes": weights.pop(f"{stem}ple_embedding.ngram_heads_vocab_sizes").tolist(),
        "embedding_length_per_layer_input": table.shape[1],
    }
    own = {part: weights.pop(f"{stem}{part}_proj.weight") for part in ("key", "value")}
    own |= {f"norm_{part}": weights.pop(f"{stem}norm_{part}.weight") + 1 for part in ("key", "query", "conv")}
    own["conv1d"] = weights.pop(f"{stem}conv1d.weight")[:, 0]
    weights |= {f"blk.{layer}.ple_{part}.weight": weight for part, weight in own.items()}
    weights["per_layer_token_embd.weight"] = table


def gemma(config, weights, settings):
    slides, ropes = [kind == "sliding_attention" for kind in config["layer_types"]], config["rope_parameters"]
    full = config | next(iter(config["per_layer_config"].values()))
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    settings |= {
        "attention.head_count_kv": [(config if slide else full)["num_key_value_heads"] for slide in slides],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }
    pairs = full["head_dim"] // 2
    turning = torch.arange(pairs) < pairs * ropes["full_attention"]["partial_rotary_factor"]
    weights["rope_freqs.weight"] = torch.where(turning, 1.0, 1e30)
    for stem in stems(weights, "layer_scalar"):
        weights[f"{stem}layer_scalar.weight"] = weights.pop(f"{stem}layer_scalar")
    for stem in stems(weights, "router.scale"):
        settings["expert_used_count"] = config["top_k_experts"]
        for name in ("experts.gate_up_proj", "experts.down_proj"):
            weights[f"{stem}{name}.weight"] = weights.pop(stem + name)
        block = f"blk.{stem.split('.')[2]}"
        weights[f"{block}.ffn_gate_inp.scale"] = weights.pop(f"{stem}router.scale")
        weights[f"{block}.ffn_down_exps.scale"] = weights.pop(f"{stem}router.per_expert_scale")


def stems(weights, ending):
    return [name.removesuffix(ending) for name in weights if name.endswith(ending)]


CONVERSIONS = {"gpt-oss": gpt_oss, "deepseek2": deepseek, "gemma4": gemma, "qwen4exp": qwen4}
CONVERSIONS |= dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), hybrid)
