"""Sound kernels raise no alarm, and what their trials launch is what the real calls do."""

import pytest
import torch
import typer
from typer.testing import CliRunner

import warpsmith as ws
from tests.checkpoints import write_checkpoint
from tests.ops.compare import normal
from tests.selfcheck.cards import CPU, Fault
from warpsmith import jit
from warpsmith.cli.doctor import doctor
from warpsmith.formats.samples import random_weight
from warpsmith.jit import selfcheck
from warpsmith.jit.devices import apply_switches, standing_in
from warpsmith.jit.gpu import SELF_CHECK_SWITCH
from warpsmith.ops import doctor as ops_doctor

PROMPTS = [list(range(3, 43)), [5, 6, 7]]


def assert_well_within_bounds(verdicts):
    assert verdicts
    assert not [verdict for verdict in verdicts if verdict.error > 0.5]


def generate(folder, device):
    engine = ws.load(folder, device=device, context=96)
    return [done.token_ids for done in engine.generate(PROMPTS, max_tokens=4, ignore_eos=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "tokens", "kind"),
    [
        ("Q4_K", 1, {}),
        ("MXFP4", 5, {}),
        ("FP8_BLOCK", 40, {"hopper": True}),
        ("Q8_0", 130, {"has_tensor_cores": False}),
    ],
)
def test_quantized_weights(unverified, format, tokens, kind):
    weight = random_weight((128, 256), format, torch.Generator().manual_seed(0))
    with unverified(**kind), selfcheck.recording() as verdicts:
        ws.linear(normal(tokens, 256), weight)
    assert_well_within_bounds(verdicts)


def test_a_row_of_weights_that_dwarfs_the_others(unverified):
    weight = normal(48, 64)
    weight[7] *= 1000
    with unverified(), selfcheck.recording() as verdicts:
        ws.linear(normal(1, 64), weight)
    assert_well_within_bounds(verdicts)


@pytest.mark.slow
def test_a_whole_model_gives_the_same_tokens_and_launches_only_what_passed(unverified, tmp_path):
    folder, launched = write_checkpoint(tmp_path / "model", "qwen3_5_moe_text"), []
    with unverified() as gpu, selfcheck.recording() as verdicts:
        gpu.trace = lambda kernel, accesses: launched.append(kernel.variant)
        checked = generate(folder, CPU)
        with_trials, launched[:] = list(launched), []
        gpu.verified = True
        assert generate(folder, CPU) == checked
    assert_well_within_bounds(verdicts)
    assert not [str(variant) for variant in set(launched) if with_trials.count(variant) <= launched.count(variant)]


def run_doctor(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    result = CliRunner().invoke(app, ["--check", *arguments], catch_exceptions=False)
    return result.exit_code, [line.split(maxsplit=2)[1:] for line in result.stdout.splitlines() if line[:5] == "Check"]


def test_the_doctor_has_nothing_to_check_on_the_cpu():
    code, findings = run_doctor("--device", "cpu")
    assert (code, [verdict for verdict, _ in findings]) == (0, ["note"])


@pytest.mark.slow
def test_the_doctor_reports_a_broken_kernel_and_passes_the_others(unverified, monkeypatch):
    for name, size in ("HIDDEN", 256), ("FORMATS", ["BF16"]), ("TOKENS", [1]):
        monkeypatch.setattr(ops_doctor, name, size)
    with unverified(Fault("pick_token", "kNoToken && settings.filtered()", "kNoToken && false")):
        code, findings = run_doctor("--device", "cpu")
    assert code == 1
    others = [(verdict, text.split(":")[0]) for verdict, text in findings if verdict != "ok"]
    assert others == [("fault", "sampling"), ("note", "sampling")]


@pytest.mark.gpu
def test_the_doctor_passes_a_real_gpu():
    code, findings = run_doctor()
    assert (code, [text for verdict, text in findings if verdict != "ok"]) == (0, [])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "gemma4_text"])
def test_forced_checks_change_no_token_on_a_real_gpu(tmp_path, monkeypatch, family):
    folder, device = write_checkpoint(tmp_path, family), jit.resolve_device()
    monkeypatch.setenv(SELF_CHECK_SWITCH, "1")
    gpu = apply_switches(type(jit.gpu_for(device))(device.index))
    with standing_in(gpu, device), selfcheck.recording() as verdicts:
        checked = generate(folder, device)
        gpu.verified = True
        assert generate(folder, device) == checked
    assert_well_within_bounds(verdicts)
