"""When a trial runs, and what is remembered of it."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import warpsmith as ws
from tests.facts import h100
from tests.ops.compare import assert_rows_close, normal
from tests.selfcheck.cards import Fault
from warpsmith.errors import DeviceError
from warpsmith.jit import selfcheck
from warpsmith.jit.gpu import SELF_CHECK_SWITCH
from warpsmith.jit.variant import PACKAGE

X, WEIGHT = normal(1, 64), normal(48, 64)
FAULT = Fault("gemv_linear", "y, scale}", "y, blockIdx.x ? scale : 0.0f}")


def launches_of(launches, weight=WEIGHT):
    launches.clear()
    ws.linear(X, weight)
    return len(launches)


@pytest.mark.parametrize(
    ("changes", "compiler", "forced", "verified"),
    [
        ({}, "NVRTC 13.0", "0", True),
        ({}, "NVRTC 13.0", "1", False),
        ({}, "NVRTC 12.8", "0", False),
        ({"num_sms": 114}, "NVRTC 13.0", "0", False),
        ({"arch": "sm_89"}, "NVRTC 13.0", "0", False),
    ],
)
def test_only_the_set_up_that_ran_the_tests_is_verified(monkeypatch, changes, compiler, forced, verified):
    gpu = h100(**changes)
    monkeypatch.setattr(type(gpu), "compiler", compiler)
    monkeypatch.setenv(SELF_CHECK_SWITCH, forced)
    assert gpu.verified is verified


def test_a_trial_runs_once_for_a_chip_and_a_compiler(unverified, launches):
    with unverified():
        assert launches_of(launches) > 1
        assert launches_of(launches) == 1
    with unverified():
        assert launches_of(launches) == 1
    for name, value in ("compiler", "g++ 99"), ("num_sms", 5):
        with unverified() as gpu:
            setattr(gpu, name, value)
            assert launches_of(launches) > 1


def test_a_trial_leaves_the_global_generator_alone(unverified):
    state = torch.get_rng_state()
    with unverified():
        ws.linear(X, WEIGHT)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failure_is_remembered_even_if_the_kernel_would_pass_now(unverified, caplog):
    with unverified(FAULT):
        ws.linear(X, WEIGHT)
    with unverified() as gpu:
        ws.linear(X, WEIGHT)
        assert [verdict.kernel for verdict in selfcheck.remembered_failures(gpu)] == ["linear gemv"]
    assert len(caplog.messages) == 2


@pytest.mark.parametrize("damage", ["", "[1]", '{"error": 0.0}'])
def test_a_damaged_verdict_costs_another_trial(unverified, launches, tmp_path, damage):
    with unverified():
        ws.linear(X, WEIGHT)
    (path,) = (tmp_path / "cache").rglob("*.json")
    path.write_text(damage)
    with unverified():
        assert launches_of(launches) > 1


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_weights_that_say_nothing_neither_blame_a_kernel_nor_clear_it(unverified, caplog, value):
    with unverified(FAULT):
        ws.linear(X, torch.full_like(WEIGHT, value))
        assert not caplog.messages
        assert_rows_close(ws.linear(X, WEIGHT), X.double() @ WEIGHT.double().T)


def test_a_first_call_inside_a_capture_is_an_error(unverified, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with unverified() as gpu, pytest.raises(DeviceError, match="make the same call once before the capture"):
        selfcheck.passing("op", gpu, torch.device("cuda"), lambda _: ("kernel",), pytest.fail)


PROGRAM = """
import sys, torch, warpsmith as ws
from tests.selfcheck.cards import card
with card(None, sys.argv[1]) as gpu:
    launches = []
    gpu.trace = lambda kernel, accesses: launches.append(kernel)
    ws.route(torch.ones(1, 16), 2)
print(len(launches))
"""


@pytest.mark.slow
def test_another_process_remembers_until_a_source_changes(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "warpsmith")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"WARPSMITH_CACHE": str(tmp_path / "cache"), "PYTHONPATH": paths}

    def launches():
        command = [sys.executable, "-c", PROGRAM, os.environ["WARPSMITH_CACHE"]]
        return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    assert (launches(), launches()) == (2, 1)
    with (package / "ops" / "route" / "choose.cuh").open("a") as header:
        header.write("// changed\n")
    assert launches() == 2
