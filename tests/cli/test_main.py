import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from warpsmith import jit
from warpsmith.cli import main, options
from warpsmith.errors import ArgumentError, CapacityError, DeviceError, FileError


@pytest.fixture
def run_into(monkeypatch):
    """Run a command in which `fault` is called."""

    def run(fault):
        monkeypatch.setattr(jit, "resolve_device", lambda device: fault())
        return main(["bench", "moe"])

    return run


def raising(error):
    def fault():
        raise error

    return fault


def test_help_names_every_command_and_needs_no_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "warpsmith"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("run", "doctor", "bench"))
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize("command", ["", "run", "serve", "bench moe"])
def test_h_is_help(capsys, command):
    assert main([*command.split(), "-h"]) == 0
    assert f"warpsmith {command}" in capsys.readouterr().out


def test_a_shipped_problem_stands_in_only_for_one_that_is_absent(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(options, "_SHIPPED", root := Path(__file__).parents[2])
    monkeypatch.chdir(tmp_path)
    Path("problems/softmax").mkdir(parents=True)
    for name in ("problems/softmax", "problems/absent", "README.md", ".", "problems/" + "x" * 300):
        assert options.own_or_shipped(Path(name)) == Path(name)
    assert not capsys.readouterr().err
    for name in ("problems/rms_norm", "./plans/cpu.md"):
        assert options.own_or_shipped(Path(name)) == root / name
        assert str(root / name) in capsys.readouterr().err


def test_the_version_is_the_installed_one_and_needs_no_installation(capsys, monkeypatch):
    installed = metadata.version("warpsmith")
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **context: iter(()))
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"warpsmith {installed}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fly", "'fly'"),
        ("run", "See 'warpsmith run --help'"),
        ("bench", "See 'warpsmith bench --help'"),
        ("bench moe --fast", "--fast"),
        ("bench moe --tokens", "--tokens"),
        ("bench decode --context many", "--context"),
    ],
)
def test_a_usage_error_is_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        (raising(ArgumentError("x is 1")), 2, "x is 1"),
        (raising(FileError("no [such] file")), 2, "no [such] file"),
        (raising(CapacityError("too large")), 1, "too large"),
        (raising(DeviceError("two\n  lines")), 1, "two lines"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried")), 1, "out of memory"),
        (raising(MemoryError()), 1, "out of memory"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), 1, "out of memory"),
        (raising(KeyboardInterrupt()), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line(capsys, run_into, fault, code, line):
    assert run_into(fault) == code
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"warpsmith: {line}")


def test_a_bug_keeps_its_traceback(run_into):
    with pytest.raises(RuntimeError, match="a bug"):
        run_into(raising(RuntimeError("a bug")))
