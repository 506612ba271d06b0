import json

import gguf
import pytest
import torch

import warpsmith as ws
from warpsmith import jit
from warpsmith.bench import dequant, table
from warpsmith.cli import main
from warpsmith.formats import samples

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    monkeypatch.setitem(dequant.SHAPES, "cpu", (2, 8, 512))


def test_the_scalar_kernel_equals_the_gguf_package(device):
    data = samples.random_file_rows((3, 512), "IQ4_XS", torch.Generator(device).manual_seed(0))
    expected = torch.from_numpy(gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType.IQ4_XS))
    assert torch.equal(dequant.scalar(jit.gpu_for(data.device), data).cpu(), expected.bfloat16())


def test_iq4_xs_races_the_scalar_kernel(device, launches, monkeypatch):
    monkeypatch.setattr(dequant.measure, "sets_to_stay_cold", lambda size, device: 2)
    report = dequant.run("IQ4_XS", device)
    assert report.contenders == ["warpsmith", "scalar"]
    assert set(launches) == {"dequantize", "scalar_iq4_xs"}
    assert "copying" in table.render(report)


def test_the_floor_counts_bytes_read_and_written(capsys):
    assert main(["bench", "dequant", "--format", "Q4_K,Q8_0", "--device", "cpu", "--json"]) == 0
    for line, size in zip(capsys.readouterr().out.splitlines(), (144 / 256, 34 / 32), strict=True):
        report = json.loads(line)
        assert report["rows"][0]["limit"] == pytest.approx(
            1e6 * 8192 * (size + 2) / report["machine"]["bytes_a_second"]
        )


def test_a_wrong_result_gets_no_time(monkeypatch):
    monkeypatch.setattr(ws.Quantized, "dequantize", lambda weight, dtype: torch.zeros(weight.shape, dtype=dtype))
    with pytest.raises(ws.WarpsmithError, match="decodes Q8_0 wrongly"):
        dequant.run("Q8_0", CPU)
