import pytest
import torch

from tests.emulator import EMULATOR
from tests.facts import restart
from warpsmith import jit
from warpsmith.jit import tables
from warpsmith.jit.devices import standing_in
from warpsmith.optimizer.autotune.cases import base


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_TUNING", str(tmp_path / "config" / "tuning.json"))
    restart()
    yield tables.users_path()
    restart()


@pytest.fixture
def place(monkeypatch):
    """Like `device`, but odd tiles are not recorded among the kernels that every target must compile with no spills."""
    monkeypatch.setattr(base, "_MAX_STEPS", 2)
    device = jit.resolve_device()
    with standing_in(jit.gpu_for(device) or EMULATOR, device), torch.no_grad():
        yield device
