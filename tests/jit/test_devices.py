import os
import subprocess
import sys

import pytest
import torch

from tests.emulator import EMULATOR
from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.jit.devices import standing_in

CPU = torch.device("cpu")


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: count - 1)


@pytest.mark.parametrize(
    ("gpus", "name", "resolved"),
    [
        (0, None, "cpu"),
        (2, None, "cuda:1"),
        (2, "cuda", "cuda:1"),
        (2, "cuda:0", "cuda:0"),
        (2, "cpu:0", "cpu"),
        (2, CPU, "cpu"),
    ],
)
def test_resolving(monkeypatch, gpus, name, resolved):
    pretend_gpus(monkeypatch, gpus)
    assert jit.resolve_device(name) == torch.device(resolved)


@pytest.mark.parametrize(
    ("gpus", "name", "message"),
    [
        (0, "cuda", "sees no GPU"),
        (2, "cuda:2", "the last GPU is cuda:1"),
        (2, "cuda:256", "'cuda:256'"),
        *((2, name, "should be cpu, cuda or cuda:N") for name in ("gpu", "", "cuda:-1", "meta", 1.5)),
    ],
)
def test_a_bad_device(monkeypatch, gpus, name, message):
    pretend_gpus(monkeypatch, gpus)
    with pytest.raises(ArgumentError, match=message):
        jit.resolve_device(name)


def test_the_cpu_has_a_gpu_only_while_one_stands_in():
    with standing_in(EMULATOR, CPU):
        assert jit.gpu_for(torch.empty(1).device) is EMULATOR
    assert jit.gpu_for(CPU) is None
    assert jit.gpu_for(torch.device("meta")) is None


def test_importing_needs_no_bindings_and_writes_nothing(cache_folder):
    script = """
import sys
sys.modules["cuda"] = None
import torch, warpsmith, warpsmith.jit.health
assert not torch.cuda.is_initialized()
try:
    warpsmith.jit.gpu_for(torch.device("cuda", 0))
except warpsmith.WarpsmithError as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "pip install cuda-bindings" in result.stdout, result.stderr
    assert not cache_folder.exists()
