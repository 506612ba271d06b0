"""Qwen4 against transformers: several residual streams, sparse attention and n-gram embeddings."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from tests.checkpoints import COMMON, END_TOKEN, QWEN4, edit_json, edit_tensors, reference_logits, write_checkpoint
from tests.ggufs import convert
from tests.loading import CPU, load_in, planned
from tests.model.test_decoder import YARN, random_tokens, run
from tests.model.test_families import TOWERS
from tests.model.test_gguf import in_fp32
from tests.model.test_quantized import CONFIGS
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import WeightName, open_checkpoint
from warpsmith.checkpoint.ngram_table import shards_of
from warpsmith.errors import FileError
from warpsmith.jit.devices import standing_in
from warpsmith.model import host_table

EXP = "qwen4_exp_text"
TABLE = "model.layers.0.ple.ple_embedding."
UNUSUAL = {
    "num_hidden_layers": 4,
    "ple_layer_ids": [3, 1],
    "ngram_size": 4,
    "ple_embed_dim": 48,
    "ple_conv_kernel_size": 2,
    "eos_token_id": [7, END_TOKEN],
    "seed": 5,
    "hc_count": 3,
    "head_dim": 32,
    "partial_rotary_factor": 1.0,
    "indexer_compress_ratio": 2,
    "output_gate_type": None,
    "norm_topk_prob": False,
    "tie_word_embeddings": True,
    "rope_parameters": YARN,
}


def tokens_with_ends(count):
    tokens = random_tokens(count)
    tokens[5], tokens[6], tokens[11], tokens[-3], tokens[-6] = END_TOKEN, END_TOKEN, 7, END_TOKEN, 7
    return tokens


@pytest.mark.parametrize(("family", "config"), [*((family, {}) for family in QWEN4), (EXP, UNUSUAL)])
def test_logits_equal_transformers(family, config, tmp_path):
    folder, tokens = write_checkpoint(tmp_path, family, tokenizer=False, **config), tokens_with_ends(43)
    decoder, expected = load_in(torch.float32, planned(folder)), reference_logits(folder, tokens)
    for prefill in (1, 14, 30) if family == EXP and not config else (30,):  # 14 is just within the indexer's budget
        torch.testing.assert_close(run(decoder, tokens, prefill), expected, rtol=0, atol=5e-5)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen4"), EXP, tokenizer=False)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def expected(original):
    return reference_logits(original, tokens_with_ends(24))


def assert_logits(path, expected):
    torch.testing.assert_close(in_fp32(path, tokens_with_ends(24)), expected, rtol=0, atol=5e-5)


# ---- Safetensors


def test_the_published_layout_with_a_vision_tower_and_other_end_tokens(original, expected, tmp_path):
    text = COMMON | QWEN4[EXP] | {"layer_types": ["linear_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model("qwen4_exp", text_config=dict(text), vision_config=TOWERS["qwen3_5"])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    source = transformers.AutoModelForCausalLM.from_pretrained(original)
    model.model.language_model.load_state_dict(source.model.state_dict())
    model.lm_head.load_state_dict(source.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", text_config=text, eos_token_id=[7, 3])
    assert_logits(tmp_path, expected)


def test_the_hash_follows_from_the_config_unless_the_file_states_it(folder, expected):
    stored = open_checkpoint(folder).spec.layers[0].ngrams
    assert open_checkpoint(folder, random_weights=True).spec.layers[0].ngrams == stored
    edit_json(folder / "config.json", seed=99)
    assert open_checkpoint(folder, random_weights=True).spec.layers[0].ngrams != stored
    assert_logits(folder, expected)


def test_flash_next_has_its_published_table(tmp_path):
    """128 shards of 2,500,012 rows."""
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3.8-flash-next"]))
    plan = planned(tmp_path, random_weights=True)
    assert plan.definitions[WeightName("ngrams.table", 1)].shape == (128 * 2_500_012, 160)
    assert plan.nbytes / plan.dtype.itemsize == pytest.approx(125e9, rel=0.01)


def as_fp8(shard):
    codes = (shard * 64).to(torch.float8_e4m3fn)
    return {"weight": codes}, {"weight_scale": torch.tensor([1 / 64]).bfloat16()}, codes.float() / 64


def as_nvfp4(shard):
    codes, factors = torch.randint(16, shard.shape, dtype=torch.uint8), torch.randint(1, 9, (len(shard), 2)).float()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[codes.long()] * factors.repeat_interleave(16, 1) / 64
    own = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": factors.to(torch.float8_e4m3fn)}
    return own, {"weight_scale_2": torch.tensor(1 / 64)}, values


@pytest.mark.parametrize("encode", [as_fp8, as_nvfp4])
def test_a_quantised_table_has_one_scale_for_all_its_shards(encode, folder, device, monkeypatch):
    values = []

    def quantize(tensors):
        for index in range(3):
            stem = f"{TABLE}ngram_embedding.shard_{index}."
            own, shared, exact = encode(tensors.pop(f"{stem}weight"))
            tensors |= {stem + name: part for name, part in own.items()}
            tensors |= {f"{TABLE}ngram_embedding.{name}": part for name, part in shared.items()}
            values.append(exact)

    edit_tensors(folder, quantize)
    edit_json(folder / "config.json", quantization_config=CONFIGS["FP8_BLOCK"])
    assert_both_tables_hold(torch.cat(values), folder, device, monkeypatch)


def assert_both_tables_hold(values, path, device, monkeypatch, **options):
    plan = planned(path, **options)
    shards = shards_of(plan.sources[WeightName("ngrams.table", 0)], plan.spec.layers[0].ngrams)
    values = shards.take(torch.arange(shards.shape[0]).numpy()) if values is None else values
    ids = torch.randint(len(values), (700,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    monkeypatch.setattr(host_table, "SLAB_BYTES", 4096)  # so that slabs and shards end in different places
    for share, kind in (0.5, host_table.PinnedTable), (0, host_table.MappedTable):
        monkeypatch.setattr(host_table, "PINNED_SHARE", share)
        assert isinstance(table := host_table.open_table(shards, torch.bfloat16, device), kind)
        assert torch.equal(table.look_up(ids.to(device))().cpu(), values[ids].bfloat16())


def test_a_random_table_is_the_same_wherever_it_lies(original, device, monkeypatch):
    assert_both_tables_hold(None, original, device, monkeypatch, random_weights=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_embedding.shard_1.weight", None, r"lacks .*shard_1\.weight"),
        ("ngram_embedding.shard_2.weight", None, r"has shape \[342, 32\], but config.json calls for \[512, 32\]"),
        ("ngram_embedding.shard_2.weight", torch.Tensor.half, "shard_2.weight should be a matrix of shard_0's width"),
        ("ngram_heads_offsets", lambda offsets: offsets + 100, "head 3 has 109 rows from row 411, but should lie"),
        ("ngram_heads_vocab_sizes", torch.zeros_like, "head 0 has 0 rows"),
        (
            "layer_multipliers",
            torch.Tensor.float,
            r"layer_multipliers is torch.float32 \[3\], but should be torch.int64",
        ),
    ],
)
def test_a_damaged_table_is_refused(name, change, message, folder):
    def damage(tensors):
        tensor = tensors.pop(TABLE + name)
        tensors |= {TABLE + name: change(tensor)} if change else {}

    edit_tensors(folder, damage)
    with pytest.raises(FileError, match=message):
        planned(folder)


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("hc_count", 1, "at least 2"),
        ("hc_lowrank", 20, "a multiple of 8"),
        ("indexer_n_heads", None, "a whole number"),
        ("indexer_kv_heads", 2, "at most 1"),
        ("indexer_head_dim", 8, "at least the 16 columns that RoPE rotates"),
        ("indexer_compress_ratio", 3, "one of 1, 2, 4"),
        ("indexer_compress_ratio", 8, "a divisor of indexer_budget"),
        ("output_gate_type", "tanh", "silu, sigmoid"),
        ("ple_layer_ids", [0], "from 1 to 2"),
        ("ple_embed_dim", 100, "a multiple of 8 for each of the 4 heads"),
        ("ngram_vocab_size_base", 2**30, "at most"),
        ("eos_token_id", [], "a whole number"),
    ],
)
def test_a_bad_setting_is_named(key, value, wanted, folder):
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(FileError, match=f"{key} is .*, but should be .*{wanted}"):
        open_checkpoint(folder)


# ---- GGUF


@pytest.mark.parametrize("early", [False, True])
def test_a_gguf_file_is_the_same_model(early, original, expected, tmp_path):
    model = convert(original, early=early)
    if early:  # as from a checkpoint that transformers has saved
        model.metadata["qwen4exp.attention.compress_ratios"] = [0, 0]
    assert_logits(model.write(tmp_path / "model.gguf"), expected)


def test_a_gguf_file_of_many_types_has_their_values(original, tmp_path, device, monkeypatch):
    """The five matrices that sparse attention reads in one launch are of five types."""
    types = {"attn_q": "Q4_0", "attn_k": "Q8_0", "attn_v": "Q5_0", "q_proj": "Q4_1", "per_layer_token_embd": "IQ4_NL"}
    types |= {"hc_ffn_down_inject": "Q8_0", "hc_ffn_up": "Q4_0", "ple_key": "Q8_0"}
    models = convert(original).quantized(lambda name: name.endswith("weight") and types.get(name.split(".")[-2]))
    packed, exact = (each.write(tmp_path / f"{index}.gguf") for index, each in enumerate(models))
    table = torch.from_numpy(models[1].tensors["per_layer_token_embd.weight"])
    assert_both_tables_hold(table, packed, device, monkeypatch)
    with standing_in(None, CPU):
        actual = run(load_in(torch.float32, planned(packed)), tokens_with_ends(24), prefill=20)
        assert_logits(exact, actual)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.compress_ratios", [2, 4], "compress_ratios is .*, but should be one of 1, 2"),
        ("ple.layers", [0, 1], "ple.layers is .*, but should be the number of one layer"),
        ("ple.head_offsets", [0, 1], "head_offsets is .*, but should be a list of 4"),
        ("ple.head_offsets", [0, 1, 2, 500], "head 3 has 109 rows from row 500"),
    ],
)
def test_bad_gguf_metadata_is_named(key, value, message, original, tmp_path):
    model = convert(original)
    path = replace(model, metadata=model.metadata | {f"qwen4exp.{key}": value}).write(tmp_path / "model.gguf")
    with pytest.raises(FileError, match=message):
        open_checkpoint(path)
