import platform

import pytest
import torch

from warpsmith.ops.cpu import SWITCH, cpu_for

CPU = torch.device("cpu")
HAS_AVX2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"


@pytest.fixture(
    params=[
        "native",
        pytest.param("avx2", marks=[pytest.mark.slow, pytest.mark.skipif(not HAS_AVX2, reason="needs AVX2")]),
        pytest.param("plain", marks=pytest.mark.slow),
    ]
)
def cpu(request, monkeypatch):
    """The kernels for each instruction set that this machine can run."""
    monkeypatch.setenv(SWITCH, request.param)
    kernels = cpu_for(CPU)
    assert kernels is not None
    return kernels


@pytest.fixture
def by_reference(monkeypatch):
    """Calls a function with the references in the place of the kernels."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv(SWITCH, "reference")
            return function(*arguments, **options)

    return call
