import json
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.helpers import chat_ids
from tests.checkpoints import COMMON, FAMILIES, edit_json
from warpsmith.checkpoint import open_checkpoint
from warpsmith.checkpoint.config import read_spec
from warpsmith.checkpoint.settings import Settings
from warpsmith.errors import FileError
from warpsmith.model import weight_defs

SIZES = {
    "vocab_size": 64,
    "hidden_size": 512,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v3": {"num_hidden_layers": 4},
    "qwen3_next": {"num_hidden_layers": 4},
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "gemma4_text": {
        "num_hidden_layers": 11,
        "enable_moe_block": True,
        "top_k_experts": 2,
        "hidden_size_per_layer_input": 0,
    },
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 70) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


def spec_of(family, **values):
    return read_spec(Settings(Path("config.json"), {"model_type": family, **values}))


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_mean_what_they_do_in_transformers(family):
    sizes = SIZES | {
        key: 16 for key in FAMILIES[family] if key in ("num_experts", "num_local_experts", "n_routed_experts")
    }
    sizes |= NEEDED.get(family, {})
    filled = json.loads(transformers.AutoConfig.for_model(family, **sizes).to_json_string(use_diff=False))
    assert "rms_norm_eps" in filled
    assert spec_of(family, **sizes) == spec_of(family, **filled)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 500},
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 700.0}},
        {"rope_theta": 500, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}},
        {"rope_parameters": LLAMA3},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 128},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"attention_factor": 1.3}},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_parameters": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}},
    ],
    ids=str,
)
def test_rope_equals_transformers(rope, tmp_path):
    edit_json(tmp_path / "config.json", model_type="llama", **COMMON, **rope)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    actual = open_checkpoint(tmp_path, random_weights=True).spec.rope
    torch.testing.assert_close(torch.tensor(actual.frequencies), expected.inv_freq, rtol=1e-6, atol=0)
    assert actual.amplitude == pytest.approx(expected.attention_scaling)


def test_yarn_extends_the_context():
    assert spec_of("llama", **COMMON, rope_scaling=YARN).context == 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2", but should be .*qwen3_moe'),
        ({"model_type": None}, "model_type is null"),
        ({"hidden_size": "128"}, 'hidden_size is "128", but should be a whole number'),
        ({"hidden_size": 132}, "hidden_size is 132, but should be a multiple of 8"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, but should be at most"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7, but should be at most 6"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3, but should be a divisor"),
        ({"norm_topk_prob": "false"}, 'norm_topk_prob is "false", but should be true or false'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"hidden_act": "relu"}, 'hidden_act is "relu", but should be .*silu'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type is "dynamic", .*yarn'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_parameters.rope_type is "longrope"'),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor is missing"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one RoPE for every layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantization_config .*\(hqq\)"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_setting_is_named(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(FileError, match=rf"config\.json: .*{message}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    before = open_checkpoint(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    after = open_checkpoint(folder)
    messages = [{"role": "user", "content": "é"}]
    assert after.spec == before.spec
    assert chat_ids(after.tokenizer, messages) == chat_ids(before.tokenizer, messages)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n', "not valid JSON: .*line 2"),
        (b"[]", "should hold a JSON object"),
        (b'{"a": "\xe9"}', "is not Unicode text .at byte 7.; it should be saved as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(FileError, match=f"{name} .*{message}"):
        open_checkpoint(folder)


def test_end_tokens_come_from_every_file(folder):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[6, 7, -1])
    edit_json(folder / "tokenizer_config.json", eos_token="<|turn|>")
    assert open_checkpoint(folder).spec.end_tokens == {2, 5, 6, 7}


def test_sampling_holds_only_what_the_file_gives(folder):
    assert open_checkpoint(folder).sampling == {}
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=None, num_beams=4)
    sampling = open_checkpoint(folder).sampling
    assert sampling == {"temperature": 0.6, "top_k": 20}
    assert isinstance(sampling["top_k"], int)


ROPE_KEYS = [
    *YARN,
    *LLAMA3,
    "rope_theta",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "attention_factor",
]
OTHER_KEYS = [
    "layer_types",
    "sliding_window",
    "mlp_only_layers",
    "decoder_sparse_step",
    "rope_scaling",
    "dtype",
    "partial_rotary_factor",
    "per_layer_config",
    "n_shared_experts",
    "topk_method",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(FAMILIES)), st.sampled_from([{}, YARN, LLAMA3]), st.data())
def test_any_value_gives_a_sound_spec_or_a_file_error(family, rope, data):
    rope = rope | data.draw(st.dictionaries(st.sampled_from(ROPE_KEYS), json_values, max_size=1))
    rope = {"full_attention": rope} if family == "gemma4_text" else rope
    values = {**COMMON, **FAMILIES[family], "rope_parameters": rope, "use_sliding_window": True}
    values |= data.draw(st.dictionaries(st.sampled_from([*values, *OTHER_KEYS]), json_values, max_size=2))
    try:
        spec = spec_of(family, **values)
    except FileError as error:
        assert str(error).startswith("config.json: ")  # noqa: PT017
    else:
        assert all(size > 0 for weight in weight_defs(spec).values() for size in weight.shape)
        assert torch.tensor(spec.rope.frequencies).isfinite().all()
