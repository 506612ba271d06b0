import pytest

from warpsmith.ops.cpu import SWITCH


@pytest.fixture(autouse=True)
def references_on_the_cpu(monkeypatch):
    """These tests are of the GPU's kernels and of the references. tests/cpu has those of the CPU's kernels."""
    monkeypatch.setenv(SWITCH, "reference")
