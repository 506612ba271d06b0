import pytest
import torch
import typer
from typer.testing import CliRunner

from warpsmith.cli.doctor import doctor
from warpsmith.errors import DeviceError
from warpsmith.jit import health, nvidia, nvrtc


def run_doctor(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, {line.split()[0]: line.split(maxsplit=2)[1:] for line in result.stdout.splitlines()}


def refuse(*_):
    raise DeviceError("it is missing")


def test_with_a_gpu_it_launches_a_kernel(device, launches):
    code, findings = run_doctor()
    assert code == 0
    assert {verdict for verdict, _ in findings.values()} == {"ok"}
    assert "multiprocessors" in findings["GPU"][1]
    assert launches == ["probe"]


def test_the_cpu_alone_is_no_fault(cache_folder):
    code, findings = run_doctor("--device", "cpu")
    assert code == 0
    assert list(findings) == ["PyTorch", "GPU", "NVRTC", "C++", "Cache", "Tuning"]
    assert "models run on the CPU" in findings["GPU"][1]
    assert f"{cache_folder}: 1 kernel" in findings["Cache"][1]


def test_the_cpu_needs_neither_nvrtc_nor_a_cache(cache_folder, monkeypatch):
    cache_folder.write_text("a file in the way")
    monkeypatch.setattr(nvrtc, "version", refuse)
    code, findings = run_doctor("--device", "cpu")
    assert (code, findings["NVRTC"][0], findings["Cache"][0]) == (0, "note", "note")
    assert "set WARPSMITH_CACHE" in findings["Cache"][1]


def test_an_unusable_gpu_is_a_fault(monkeypatch):
    monkeypatch.setattr(health, "gpu_for", refuse)
    code, findings = run_doctor()
    assert (code, findings["GPU"]) == (1, ["fault", "it is missing"])


def test_a_wrong_answer_is_a_fault(device, monkeypatch):
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    code, findings = run_doctor()
    assert (code, findings["Launch"][0]) == (1, "fault")


@pytest.mark.parametrize(("driver", "verdict"), [((12, 8), "fault"), ((13, 0), "ok"), ((14, 0), "ok")])
def test_the_driver_must_reach_nvrtcs_major_version(monkeypatch, driver, verdict):
    monkeypatch.setattr(nvidia, "driver_version", lambda: driver)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 2))
    assert health._check_driver().verdict == verdict
