import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.loading import planned
from warpsmith.checkpoint import WeightName, codecs, open_checkpoint
from warpsmith.errors import FileError

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def read_all(folder, **options):
    plan = planned(folder, **options)
    weights = {name: torch.full(definition.shape, torch.nan) for name, definition in plan.definitions.items()}
    for name, destination in weights.items():
        plan.sources[name].read_into(destination)
    return weights


def assert_same_weights(actual, expected):
    torch.testing.assert_close(read_all(actual), read_all(expected), rtol=0, atol=0)


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", shard_size="300KB")


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe"])
def test_fused_experts_are_the_same_model(family, pristine, tmp_path):
    fused = write_checkpoint(tmp_path, family, fused=True)
    names = [load_file(folder / "model.safetensors").keys() for folder in (fused, pristine(family))]
    assert names[0] != names[1]
    assert_same_weights(fused, pristine(family))


def test_shards_are_one_model(sharded, folder):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_same_weights(sharded, folder)


def test_a_different_head_in_a_shard_of_its_own_is_not_tied(folder):
    first, head = folder / "model.safetensors", {}
    edit_tensors(folder, lambda tensors: head.update({"lm_head.weight": tensors.pop("lm_head.weight")}))
    places = dict.fromkeys(load_file(first), "a.safetensors") | dict.fromkeys(head, "b.safetensors")
    first.rename(folder / "a.safetensors")
    save_file(head, folder / "b.safetensors")
    edit_json(folder / "model.safetensors.index.json", weight_map=places)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert not open_checkpoint(folder).spec.tied
    assert torch.equal(read_all(folder)[WeightName("head")], head["lm_head.weight"])


@pytest.mark.parametrize("take", [dict.get, dict.pop], ids=["stored twice", "stored as the head alone"])
def test_a_tied_embedding(folder, take):
    expected = read_all(folder)[WeightName("embedding")]
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": take(tensors, EMBEDDING).clone()}))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert open_checkpoint(folder).spec.tied
    assert torch.equal(read_all(folder)[WeightName("embedding")], expected)


def test_pieces_and_types_change_nothing(folder, tmp_path, monkeypatch):
    expected = read_all(folder)
    monkeypatch.setattr(codecs, "PIECE_VALUES", 1000)
    half = write_checkpoint(tmp_path / "half", dtype=torch.bfloat16, fused=True)
    edit_json(half / "config.json", dtype="float16")
    assert open_checkpoint(half).spec.dtype == torch.bfloat16
    torch.testing.assert_close(read_all(half), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(EXPERT), f"lacks {EXPERT}, which"),
        (lambda t: t.pop(EXPERT.replace(".3.", ".0.")), r"lacks \S+experts.0.up_proj.weight, which"),
        (lambda t: t.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda t: t.update({"model.norm.bias": torch.ones(128)}), "holds model.norm.bias, for which"),
        (lambda t: t.update({EXPERT: t[EXPERT].T.contiguous()}), rf"{EXPERT} .*\[128, 32\].*\[32, 128\]"),
        (lambda t: t.update({EXPERT: t[EXPERT].to(torch.float8_e4m3fn)}), f"{EXPERT} is torch.float8_e4m3fn"),
    ],
    ids=["missing", "missing first", "missing head", "unused", "misshapen", "wrong type"],
)
def test_a_wrong_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(FileError, match=message):
        planned(folder)


def test_stored_rope_frequencies_are_not_unused_weights(folder, pristine):
    edit_tensors(folder, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}))
    assert_same_weights(folder, pristine("qwen3_moe"))


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileError, match=f"lacks {shard.name}"):
        planned(sharded)


def test_a_missing_index_is_named(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(FileError, match=r"lacks model\.safetensors\.index\.json"):
        planned(sharded)


def test_a_tensor_in_two_shards_is_named(sharded):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(FileError, match=f"{second.name} holds .* so does an earlier shard"):
        planned(sharded)


def test_an_index_cannot_reach_outside_its_folder(sharded, folder):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"x": "../model/model.safetensors"})
    with pytest.raises(FileError, match="in the same folder"):
        planned(sharded)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "is not a readable safetensors file"),
    ],
    ids=["empty", "cut in the header", "cut in the data", "pointer", "web page"],
)
def test_a_damaged_file_says_how(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileError, match=f"model.safetensors {message}"):
        planned(folder)


def test_any_changed_header_byte_is_harmless_or_a_file_error(folder):
    path = folder / "model.safetensors"
    data, expected = path.read_bytes(), open_checkpoint(folder).spec

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, int.from_bytes(data[:8], "little")), st.binary(min_size=1, max_size=1))
    def check(offset, byte):
        path.unlink()
        path.write_bytes(data[:offset] + byte + data[offset + 1 :])
        try:
            assert planned(folder).spec == expected
        except FileError as error:
            assert str(folder) in str(error)  # noqa: PT017

    check()


def test_pickles_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileError, match=r"pytorch_model\.bin .*never loaded"):
        planned(folder)


def test_random_weights_need_only_the_config(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    assert open_checkpoint(tmp_path, random_weights=True).tokenizer is None
    with pytest.raises(FileError, match="has no weights"):
        planned(tmp_path)

    weights = read_all(tmp_path, random_weights=True)
    torch.testing.assert_close(weights, read_all(tmp_path, random_weights=True), rtol=0, atol=0)
    assert not torch.equal(weights[WeightName("moe.gate", 0)], weights[WeightName("moe.gate", 1)])
    for name, weight in weights.items():
        if name.role.endswith("norm"):
            assert (weight == 1).all()
        else:
            deviation = {"embedding": 1.0, "attention.output": 0.004, "moe.down": 0.004}.get(name.role, 0.02)
            assert weight.std().item() == pytest.approx(deviation, rel=0.1)


def test_a_file_may_be_larger_than_memory(tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer=False)
    expected, path, hole = read_all(folder), folder / "model.safetensors", 2**40
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    entries = {name: entry for name, entry in json.loads(contents[8:start]).items() if name != "__metadata__"}
    for entry in entries.values():
        entry["data_offsets"] = [hole + offset for offset in entry["data_offsets"]]
    entries["model.visual.table"] = {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]}
    header = json.dumps(entries).encode()
    path.unlink()
    with path.open("wb") as file:  # sparse, and with a header that leaves the tensors unaligned
        file.write(len(header := header.ljust(len(header) | 7)).to_bytes(8, "little") + header)
        file.seek(hole, os.SEEK_CUR)
        file.write(contents[start:])
    torch.testing.assert_close(read_all(folder), expected, rtol=0, atol=0)
    path.unlink()
