import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest

from warpsmith.errors import WarpsmithError


@pytest.fixture
def register():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [(name, value)] = project["entry-points"]["vllm.general_plugins"].items()
    return EntryPoint(name, value, "vllm.general_plugins").load()


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_switched_off_it_does_not_even_import_vllm(register, monkeypatch, setting):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv("WARPSMITH_VLLM", raising=False)
    if setting is not None:
        monkeypatch.setenv("WARPSMITH_VLLM", setting)
    assert register() is None


@pytest.mark.parametrize(("setting", "message"), [("yes", "WARPSMITH_VLLM is 'yes'"), ("1", "vLLM is 0.26.0")])
def test_an_unknown_setting_or_release_is_refused(register, monkeypatch, setting, message):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.26.0"))
    monkeypatch.setenv("WARPSMITH_VLLM", setting)
    with pytest.raises(WarpsmithError, match=message):
        register()
