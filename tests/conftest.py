import functools
import os
from pathlib import Path

import pytest
import torch

from tests import launched
from tests.emulator import AMD_EMULATOR, EMULATOR, HOPPER_EMULATOR
from warpsmith import jit
from warpsmith.jit.devices import PORTABLE_SWITCH, RTX_4090_SWITCH, apply_switches, standing_in
from warpsmith.jit.gpu import SELF_CHECK_SWITCH

# For each marker, its emulator and the switches that make a real GPU the same.
KINDS = {
    "portable": (AMD_EMULATOR, (PORTABLE_SWITCH,)),
    "hopper": (HOPPER_EMULATOR, ()),
    "restricted": (EMULATOR, (RTX_4090_SWITCH,)),
}


def pytest_configure():
    os.environ.setdefault("WARPSMITH_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))
    os.environ["WARPSMITH_TUNING"] = str(Path(__file__).parents[1] / "build" / "no-tuning.json")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if "launches" in item.fixturenames and "device" in item.fixturenames:
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # so that a fault is this test's, and not the next one's
        if not item.funcargs["launches"]:
            pytest.fail("the test took the `device` fixture and launched no kernel", pytrace=False)
    return result


@pytest.fixture
def launches():
    """The names of the kernels launched so far in this test. Replaying a graph adds none."""
    names = []

    def noting(submit):
        def noted(kernel, *configuration):
            names.append(kernel.name)
            launched.record(kernel.variant)
            submit(kernel, *configuration)

        return noted

    jit.gpu_for(jit.resolve_device())  # imports the GPU's back end, if there is one
    with pytest.MonkeyPatch.context() as patch:
        for back_end in jit.Kernel.__subclasses__():
            patch.setattr(back_end, "_submit", noting(back_end._submit))
        yield names


@pytest.fixture
def device(request, launches):
    """A device on which ops launch their kernels: the GPU, or else the CPU with the emulator standing in.

    A test marked `portable` gets no tensor cores; `restricted`, no TMA or wgmma; `hopper`, both.
    """
    device = jit.resolve_device()
    kind = next((name for name in KINDS if request.node.get_closest_marker(name)), None)
    if device.type == "cuda":
        gpu = switched(device, KINDS[kind][1]) if kind else jit.gpu_for(device)
    else:
        gpu = KINDS[kind][0] if kind else EMULATOR
    if kind == "hopper" and not gpu.hopper:
        pytest.skip("needs Hopper")
    if kind == "restricted" and not gpu.has_tensor_cores:
        pytest.skip("needs tensor cores")
    gpu.verified = os.environ.get(SELF_CHECK_SWITCH) != "1"  # tests check the kernels themselves, and count launches
    with standing_in(gpu, device):
        yield device


@functools.cache
def switched(device, switches):
    with pytest.MonkeyPatch.context() as patch:
        for switch in switches:
            patch.setenv(switch, "1")
        return apply_switches(type(jit.gpu_for(device))(device.index))
