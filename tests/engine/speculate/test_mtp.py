"""A wrong head would only make answers slower, so its logits are compared with those of transformers' `MtpModel`."""

import itertools
import re

import pytest
import torch

import warpsmith as ws
from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.engine.helpers import load_on_cpu, prompts_of
from tests.engine.speculate.test_exact import assert_same
from tests.ggufs import Model
from tests.mtp import (
    add_head,
    convert_with_head,
    predictable_texts,
    reference_draft_logits,
    split_off_head,
    train_with_head,
)
from warpsmith.engine import memory_plan
from warpsmith.errors import ArgumentError, FileError


def draft_logits(engine, prompt, monkeypatch, **options):
    """For each round of an answer: the tokens before it, its drafts, and the logits that those were drawn from."""
    drafter, rounds = engine.core.runner.drafter, []
    draft = type(drafter).draft

    def recording(tokens, batches):
        logits = []
        for each in draft(drafter, tokens, batches):
            logits.append(each[0].cpu())
            yield each
        rounds.append((int(batches[-1].positions[0]) + 2 - len(batches), tokens[0, 1:].tolist(), torch.stack(logits)))

    monkeypatch.setattr(drafter, "draft", recording)
    [done] = engine.generate([prompt], temperature=3.0, seed=0, ignore_eos=True, **options)
    return [((prompt + done.token_ids)[:length], drafts, logits) for length, drafts, logits in rounds if length > 0]


def assert_as_transformers(folder, rounds, tolerance=1e-3):
    assert rounds
    for tokens, drafts, logits in rounds:
        assert (logits - reference_draft_logits(folder, tokens, drafts[:-1])).abs().max() < tolerance


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe_text",
        "deepseek_v3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_next", "qwen3_5_text", "glm4_moe_lite")),
    ],
)
def test_drafts_after_chunks_rounds_and_a_reused_prefix(tmp_path, monkeypatch, family):
    folder, [prompt] = add_head(write_checkpoint(tmp_path, family)), prompts_of(58)
    engine = load_on_cpu(folder, ahead=True, speculate="mtp", drafts=3, token_budget=25)
    rounds = draft_logits(engine, prompt, monkeypatch, max_tokens=14)
    assert len({len(later[0]) - len(earlier[0]) for earlier, later in itertools.pairwise(rounds)}) > 1
    assert_as_transformers(folder, rounds)
    assert_as_transformers(folder, draft_logits(engine, [*prompt[:32], 3, 4], monkeypatch, max_tokens=5))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", pytest.param("glm4_moe_lite", marks=pytest.mark.slow)])
def test_a_gguf_file_has_its_head_inside_or_beside_it(tmp_path, monkeypatch, family):
    folder = add_head(write_checkpoint(tmp_path / "model", family))
    whole = convert_with_head(folder, tmp_path / "scratch")
    assert "blk.2.nextn.shared_head_norm.weight" in whole.tensors
    alone, head = split_off_head(whole)
    (files := tmp_path / "files").mkdir()
    head.write(files / "mtp-Model-Q8_0.gguf")
    foreign = Model(head.architecture, head.metadata | {f"{head.architecture}.embedding_length": 64}, head.tensors)
    foreign.write(files / "mtp-Model-F32.gguf")
    for path in whole.write(tmp_path / "whole.gguf"), alone.write(files / "Model-F32.gguf"):
        engine = load_on_cpu(path, speculate="auto", drafts=2)
        tolerance = 1e-3 if engine.core.runner.decoder.dtype == torch.float32 else 0.5
        assert_as_transformers(folder, draft_logits(engine, *prompts_of(9), monkeypatch, max_tokens=4), tolerance)


def test_a_missing_or_damaged_head_is_left_out_unless_it_was_asked_for(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, "qwen3_5_moe_text")
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    assert ws.load(folder, device="cpu").core.runner.drafter is None
    assert ws.load(folder, device="cpu", random_weights=True).core.runner.drafter is not None
    assert not caplog.text
    with pytest.raises(ArgumentError, match="speculate is 'mtp', but the checkpoint has no MTP head"):
        ws.load(folder, device="cpu", speculate="mtp")

    edit_tensors(add_head(folder), lambda tensors: tensors.pop("mtp.norm.weight"))
    assert len(ws.load(folder, device="cpu").generate([[3]], max_tokens=2, ignore_eos=True)[0].token_ids) == 2
    assert re.search("The MTP head is left out: .* lacks mtp.norm.weight", caplog.text)
    with pytest.raises(FileError, match=r"lacks mtp\.norm\.weight"):
        ws.load(folder, device="cpu", speculate="mtp")


def test_a_head_of_nans_costs_only_drafts(tmp_path):
    folder = add_head(write_checkpoint(tmp_path, "qwen3_5_moe_text"))
    edit_tensors(folder, lambda tensors: tensors["mtp.fc.weight"].fill_(torch.nan))
    options = {"max_tokens": 5, "ignore_eos": True, "logprobs": 0, "frequency_penalty": 1}
    [done] = load_on_cpu(folder, ahead=True, speculate="mtp", drafts=2).generate([[3, 4]], **options)
    assert_same(done, *load_on_cpu(folder).generate([[3, 4]], **options))
    assert done.drafted_tokens > done.accepted_tokens == 0


def test_auto_gives_up_no_context_for_a_head(tmp_path, monkeypatch, caplog):
    folder = add_head(write_checkpoint(tmp_path, "qwen3_5_moe_text", max_position_embeddings=65536))
    monkeypatch.setattr(memory_plan, "free_bytes", lambda device: memory_plan.WORKING_BYTES["cpu"] + 20_000_000)
    off, auto, mtp = (ws.load(folder, device="cpu", speculate=mode) for mode in ("off", "auto", "mtp"))
    assert mtp.context < auto.context == off.context < 65536
    assert "would cost context" in caplog.text
    assert ws.load(folder, device="cpu", context=2048).core.runner.drafter is not None


@pytest.mark.slow
def test_a_trained_hybrid_accepts_most_drafts_and_rolls_back_the_rest(tmp_path):
    folder, [prompt] = train_with_head(tmp_path), predictable_texts(1, 12).tolist()
    engine, plain = load_on_cpu(folder, ahead=True, speculate="mtp", drafts=3), load_on_cpu(folder)
    for sampling in {}, {"temperature": 1.0, "seed": 0}:
        options = {"max_tokens": 100, "ignore_eos": True, "logprobs": 0, **sampling}
        [done], [expected] = engine.generate([prompt], **options), plain.generate([prompt], **options)
        assert_same(done, expected)
        assert done.accepted_tokens > 0.6 * done.drafted_tokens
    assert done.accepted_tokens < done.drafted_tokens
