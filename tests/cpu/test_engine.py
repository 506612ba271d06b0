"""Whole models on the CPU's kernels, and what happens without them."""

import pytest
import torch

import warpsmith as ws
from tests.checkpoints import reference_logits, write_checkpoint
from warpsmith.formats import Quantized
from warpsmith.ops import cpu as back_end

TOKENS = list(range(3, 50))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen2_moe", dtype=torch.bfloat16)


def test_weights_stay_packed_and_give_the_references_logits(cpu, by_reference, folder):
    engine = ws.load(folder, device="cpu", quantize="Q8_0")
    decoder = engine.core.runner.decoder
    assert isinstance(decoder.layers[0].ffn.body.routed.experts.down, Quantized)
    assert decoder.dtype == torch.bfloat16
    expected = by_reference(lambda: ws.load(folder, device="cpu", quantize="Q8_0").logits(TOKENS))
    assert (engine.logits(TOKENS) - expected).norm(dim=1).median() < 0.02 * expected.norm(dim=1).median()


def test_bf16_weights_err_less_than_in_transformers(cpu, folder):
    exact = reference_logits(folder, TOKENS)
    ours, theirs = ws.load(folder, device="cpu").logits(TOKENS), reference_logits(folder, TOKENS, torch.bfloat16)
    assert (ours - exact).norm() < (theirs - exact).norm()


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-c++", "no-such-c++ is not installed"), ("false", "failed")])
def test_without_a_compiler_the_references_run_after_one_notice(folder, monkeypatch, caplog, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv(back_end.SWITCH, compiler)  # a target that this process has not compiled
    monkeypatch.setitem(back_end.TARGETS, compiler, ())
    engine = ws.load(folder, device="cpu")
    assert len(engine.generate([TOKENS], max_tokens=3, ignore_eos=True)[0].token_ids) == 3
    [notice] = (message for message in caplog.messages if "g++ or clang++" in message)
    assert reason in notice


def test_an_unknown_target_is_refused(folder, monkeypatch):
    monkeypatch.setenv(back_end.SWITCH, "avx3")
    with pytest.raises(ws.WarpsmithError, match="WARPSMITH_CPU is 'avx3'; it should be one of native, avx2"):
        ws.load(folder, device="cpu")
