import gc
import random
import struct
import time
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch

from tests.checkpoint.test_weights import assert_same_weights, read_all
from tests.ggufs import Model
from tests.loading import CPU, planned
from warpsmith.checkpoint import WeightName, open_checkpoint
from warpsmith.checkpoint.gguf.header import read_file
from warpsmith.errors import FileError
from warpsmith.model import plan_load

UP = "blk.1.ffn_up_exps.weight"


@contextmanager
def within(seconds):
    """Of CPU time. Other tests' objects are frozen, since one pass of the collector over them can take that long."""
    gc.freeze()
    start = time.process_time()
    try:
        yield
        assert time.process_time() - start < seconds
    finally:
        gc.unfreeze()


def header(tensors, keys, *rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(rest) + bytes(256)


def string(text):
    return struct.pack("<Q", len(text)) + text


def tensor(*sizes, name=b"t", kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


LLAMA = string(b"general.architecture") + struct.pack("<I", 8) + string(b"llama")


def test_the_header_reads_as_the_gguf_package_reads_it(model, path):
    model.metadata |= {"text": "h\N{SNOWMAN}llo", "flag": True, "nested": [[1, 2], [3]]}
    ours, theirs = read_file(model.write(path)), gguf.GGUFReader(path)
    values = dict(ours.metadata.values)
    assert values.pop("nested") == [[1, 2], [3]]
    assert values == {
        key: field.contents() for key, field in theirs.fields.items() if key[:5] not in ("GGUF.", "neste")
    }
    assert ours.entries == [(t.name, tuple(t.shape[::-1]), t.tensor_type, t.data_offset) for t in theirs.tensors]


def test_a_large_vocabulary_is_read_quickly(path):
    def strings(key):
        items = (string(b"token%d" % index) for index in range(150_000))
        return string(key) + struct.pack("<IIQ", 9, 8, 150_000) + b"".join(items)

    path.write_bytes(header(0, 2, strings(b"tokens"), strings(b"merges")))
    with within(0.5):
        metadata = read_file(path).metadata
    assert metadata.get("merges")[-1] == "token149999"


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_any_alignment_loads(model, path, folder, alignment):
    assert_same_weights(model.write(path, alignment=alignment), folder)


def test_a_file_needs_no_extension(model, tmp_path, folder):
    assert_same_weights(model.write(tmp_path / "sha256-0123"), folder)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_parts_are_one_model_whose_head_may_be_in_the_last(model, path, folder, small_first_shard):
    model.tensors["output.weight"] = model.tensors.pop("output.weight")
    first = model.write(path, split_max_tensors=10, small_first_shard=small_first_shard)
    assert len(list(path.parent.glob("*.gguf"))) > 2
    assert not open_checkpoint(first).spec.tied
    assert_same_weights(first, folder)


def test_a_wrong_part_is_named(model, path):
    first = model.write(path, split_max_tensors=10)
    _, second, third = sorted(path.parent.glob("*.gguf"))
    with pytest.raises(FileError, match=f"name its first part, {first.name}"):
        planned(second)
    third.replace(second)
    with pytest.raises(FileError, match=f"{second.name}: split.no is 2, but should be 1"):
        planned(first)
    second.unlink()
    with pytest.raises(FileError, match=f"lacks {second.name}, part 2 of 3"):
        planned(first)
    with pytest.raises(FileError, match="its name should end in -00001-of-00003"):
        planned(first.rename(path))


def test_experts_one_by_one_or_fused_are_the_same_model(model, path, folder):
    tensors = model.tensors
    for role in ("gate", "up", "down"):
        tensors |= {
            f"blk.0.ffn_{role}.{e}.weight": w for e, w in enumerate(tensors.pop(f"blk.0.ffn_{role}_exps.weight"))
        }
    tensors["blk.1.ffn_gate_up_exps.weight"] = np.hstack([tensors.pop("blk.1.ffn_gate_exps.weight"), tensors.pop(UP)])
    assert_same_weights(model.write(path), folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:10], "is truncated"),
        (lambda data: data[:2000], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "is not a GGUF file"),
        (lambda data: b"GGUF\1" + data[5:], "is GGUF version 1"),
    ],
    ids=["empty", "cut in the counts", "cut in the metadata", "cut in the data", "pointer", "web page", "old"],
)
def test_a_damaged_file_says_how(model, path, damage, message):
    path.write_bytes(damage(model.write(path).read_bytes()))
    with pytest.raises(FileError, match=f"model.gguf {message}"):
        planned(path)


def test_a_big_endian_file_says_so(model, path):
    with pytest.raises(FileError, match="is big-endian"):
        planned(model.write(path, endianess=gguf.GGUFEndian.BIG))


ABSURD = {
    "claims 9,223,372,036,854,775,808 tensors": header(2**63, 0),
    "claims 1,099,511,627,776 metadata keys": header(0, 2**40),
    "bytes long": header(0, 1, struct.pack("<Q", 2**64 - 1)),
    "items in an array": header(0, 1, string(b"k"), struct.pack("<IIQ", 9, 8, 2**50)),
    "nest more than": header(0, 1, string(b"k"), struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 5000),
    "unknown type 77": header(0, 1, string(b"k"), struct.pack("<I", 77)),
    "appears twice": header(0, 2, LLAMA, LLAMA),
    "general.alignment is 0": header(0, 1, string(b"general.alignment"), struct.pack("<II", 4, 0)),
    "4,000,000,000 dimensions": header(1, 0, string(b"t"), struct.pack("<I", 4 * 10**9)),
    "no F32 tensor has t's shape": header(1, 1, LLAMA, tensor(2**63, 2**63)),
    "no Q8_0 tensor has t's shape": header(1, 1, LLAMA, tensor(33, kind=8)),
    "is truncated": header(1, 1, LLAMA, tensor(8, offset=2**63)),
    "does not start on a multiple of 32": header(1, 1, LLAMA, tensor(8, offset=4)),
    "t and u overlap": header(2, 1, LLAMA, tensor(16), tensor(8, name=b"u", offset=32)),
    "a tensor of that name already": header(2, 1, LLAMA, tensor(8), tensor(8, offset=32)),
    "is type 999": header(1, 1, LLAMA, tensor(8, kind=999)),
    "is I32, which Warpsmith cannot read": header(1, 1, LLAMA, tensor(8, kind=26)),
}


@pytest.mark.parametrize("message", ABSURD)
def test_an_absurd_header_is_refused_at_once(path, message):
    with path.open("wb") as file:
        file.write(ABSURD[message])
        file.truncate(2**34)  # sparse: so large that its size alone rules little out
    with within(0.5), pytest.raises(FileError, match=message):
        planned(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}, which its metadata calls for"),
        (lambda t: t.pop("token_embd.weight"), "lacks token_embd.weight"),
        (lambda t: t.update({"blk.2.attn_q.weight": t[UP]}), "holds blk.2.attn_q.weight, for which"),
        (lambda t: t.update({UP: t[UP][1:]}), rf"{UP} has shape \[5, 32, 128\], but .* \[6, 32, 128\]"),
        (lambda t: t.update({"rope_freqs.weight": np.ones(5, np.float32)}), "should be 32 numbers above 0"),
    ],
    ids=["missing", "no embedding", "unused", "misshapen", "divisors"],
)
def test_a_wrong_tensor_is_named(model, path, edit, message):
    edit(model.tensors)
    with pytest.raises(FileError, match=message):
        planned(model.write(path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", 10**6),
        ("context_length", None),
        ("expert_used_count", 7),
        ("attention.head_count_kv", 3),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("rope.dimension_count", 32),
        ("rope.scaling.type", "longrope"),
    ],
)
def test_a_bad_setting_is_named_as_the_file_names_it(model, path, key, value):
    changed = model.metadata | {"qwen3moe.rope.scaling.factor": 2.0, f"qwen3moe.{key}": value}
    model.metadata = {key: value for key, value in changed.items() if value is not None}
    with pytest.raises(FileError, match=f"model.gguf: qwen3moe.{key} is "):
        planned(model.write(path))


def test_absurd_sizes_are_refused_at_once(model, path):
    model.metadata |= {"qwen3moe.block_count": 1024, "qwen3moe.expert_count": 65536}
    model.write(path)
    with within(1), pytest.raises(FileError, match=r"lacks blk\.2\.attn_norm"):
        planned(path)


def test_an_unknown_architecture_is_named(path):
    with pytest.raises(FileError, match=r'general\.architecture is "clip", but .* qwen3moe'):
        planned(Model("clip", {}, {}).write(path))


def test_sampling_settings_come_from_the_file(model, path):
    model.metadata |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    assert open_checkpoint(model.write(path)).sampling == {"temperature": 0.5, "top_k": 20}


def test_a_plain_or_quantised_vector_is_read(model, path):
    packed, exact = model.quantized({"output_norm.weight": "Q8_0", "blk.0.attn_norm.weight": "BF16"}.get)
    assert WeightName("final_norm") not in planned(packed.write(path)).quant.formats
    torch.testing.assert_close(read_all(path), read_all(exact.write(path.with_stem("exact"))), rtol=0, atol=0)


def test_any_damage_to_the_header_is_harmless_or_a_file_error(model, path):
    data, rng, refused = model.write(path).read_bytes(), random.Random(0), 0
    end = min(entry.offset for entry in read_file(path).entries)
    extremes = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\1\0"]
    for _ in range(1000):
        # Most of a header is its vocabulary, so half of the changes aim at what lies on either side.
        at = rng.choice([rng.randrange(end), rng.randrange(end), rng.randrange(900), end - 1 - rng.randrange(2000)])
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(16)]), rng.choice(extremes)])
        with path.open("r+b") as file:
            file.write(data[:at] + patch + data[at + len(patch) : end + 8])
        try:
            plan_load(checkpoint := open_checkpoint(path), CPU)
            if tokenizer := checkpoint.tokenizer:
                assert isinstance(tokenizer.decode(tokenizer.encode("Hello <|end|>")), str)
        except FileError as error:
            assert str(path) in str(error)  # noqa: PT017
            refused += 1
    assert 300 < refused < 1000
