import json

import pytest
import torch

from warpsmith import jit
from warpsmith.bench import exp
from warpsmith.cli import main


@pytest.mark.parametrize("way", [exp.Way(sixteenths=7), exp.Way(torch.float16), exp.Way(torch.bfloat16)], ids=str)
def test_the_kernel_takes_every_step_in_the_way_that_it_is_named(device, way):
    """The tolerance in FP32 is far below the polynomial's error, so it must fall on the same values."""
    x = torch.linspace(0, exp.LARGEST, exp.THREADS * exp.CHAINS).to(way.dtype)
    for steps in 1, 9:
        y = exp.launch(jit.gpu_for(device), way, x.to(device), steps).cpu()
        tolerance = max(2 * torch.finfo(way.dtype).eps, 2e-6)
        torch.testing.assert_close(y, exp.reference(way, x, steps), rtol=tolerance, atol=0)


def test_each_way_has_a_rate_and_its_error(tmp_path, capsys):
    assert main(["bench", "exp", "--device", "cpu", "--json", "--plot", str(tmp_path / "exp.png")]) == 0
    scores = json.loads(capsys.readouterr().out)["rows"][0]["scores"]
    assert len(scores) == len(exp.WAYS)
    assert all(score["value"] > 0 for score in scores.values())
    errors = [scores[name]["error"] for name in ("library, FP32", "polynomial", "library, FP16", "library, BF16")]
    assert errors[0] < 1e-6 < errors[1] < 1.1e-4 < errors[2] < exp.BF16_ROUNDING < errors[3]
    assert (tmp_path / "exp.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_it_times_the_kernel_where_there_is_one(device, launches, monkeypatch):
    monkeypatch.setattr(exp, "_BLOCKS_PER_SM", 1)
    monkeypatch.setattr(exp, "_STEPS", 1)
    monkeypatch.setattr(exp, "WAYS", (exp.PLAIN, exp.Way(sixteenths=7)))
    monkeypatch.setattr(exp, "MIXES", exp.WAYS[1:])
    assert exp.run(device).contenders == ["hardware, FP32", "mix, 7/16 polynomial"]
    assert "exponentials" in launches
