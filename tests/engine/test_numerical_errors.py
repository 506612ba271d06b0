"""Damaged weights and overflows fail the requests that they touch, and no other."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import FAMILIES, edit_tensors, write_checkpoint
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of
from warpsmith.chat import load
from warpsmith.errors import FileError, NumericalError

POISON = 77


def spoiled(source, folder, name, value=math.nan, index=...):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_tensors(folder, lambda tensors: tensors[name][index].fill_(value))
    return folder


def first_layer(folder):
    """The names of its tensors, and of those outside all layers. A token need not reach any one expert."""
    names = load_file(folder / "model.safetensors")
    return [name for name in names if ("layers.0." in name or "layers." not in name) and ".experts." not in name]


@pytest.mark.parametrize(
    "family", [f if f == "qwen3_moe" else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_nan_in_any_tensor_is_an_error(tmp_path, family):
    source = write_checkpoint(tmp_path / "source", family)
    for name in first_layer(source):
        with pytest.raises(NumericalError, match="damaged weights"):
            load_on_cpu(spoiled(source, tmp_path / "spoiled", name)).generate(prompts_of(9))


def test_an_overflow_is_an_error(tmp_path):
    folder = write_checkpoint(tmp_path, "llama")
    edit_tensors(
        folder, lambda tensors: [tensors[f"model.layers.0.mlp.{n}_proj.weight"].mul_(1e30) for n in ("up", "down")]
    )
    with pytest.raises(NumericalError, match="overflow"):
        list(load_on_cpu(folder).stream([{"role": "user", "content": "Hello"}]))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["mlp.gate.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"])
def test_the_kernels_lose_no_nan(tmp_path, device, name, count):
    source = write_checkpoint(tmp_path / "source", dtype=torch.bfloat16)
    folder = spoiled(source, tmp_path / "spoiled", f"model.layers.0.{name}", index=(1, 1))
    engine = load(folder, device=device, context=64, cache_tokens=256)
    with pytest.raises(NumericalError):
        engine.generate(prompts_of(*[count] * count))


def check_that_others_go_on(engine):
    sound = [[token + (token == POISON) for token in prompt] for prompt in prompts_of(40, 7)]
    options = {"max_tokens": 4, "ignore_eos": True, "logprobs": 2}
    first, failed, last = engine.generate([sound[0], [*sound[0][:35], POISON], sound[1]], **options)
    assert [done.finish_reason for done in (first, failed, last)] == ["length", "error", "length"]
    for field in ("token_ids", "text", "logprobs"):
        with pytest.raises(NumericalError):
            getattr(failed, field)
    assert [first.token_ids, last.token_ids] == [done.token_ids for done in engine.generate(sound, **options)]
    assert_idle(engine)


@pytest.mark.parametrize("ahead", [False, True])
def test_other_requests_go_on(folder, tmp_path, ahead):
    check_that_others_go_on(
        load_on_cpu(spoiled(folder, tmp_path, "model.embed_tokens.weight", index=POISON), ahead=ahead)
    )


def test_other_requests_go_on_in_the_kernels(tmp_path, device):
    source = write_checkpoint(tmp_path / "source", num_experts=2, dtype=torch.bfloat16)
    folder = spoiled(source, tmp_path / "spoiled", "model.embed_tokens.weight", index=POISON)
    check_that_others_go_on(load(folder, device=device, context=64, cache_tokens=256))


@pytest.mark.parametrize("kept", [0.3, 0.5, 0.9])
def test_a_download_that_ends_in_zeros_is_refused(folder, tmp_path, kept):
    path = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: int(kept * len(data))].ljust(len(data), b"\0"))
    with pytest.raises(FileError, match="unfinished download"):
        load_on_cpu(path.parent)
