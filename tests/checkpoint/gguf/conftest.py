import pytest

from tests.ggufs import convert


@pytest.fixture
def model(pristine):
    """A Qwen3-MoE that the test may change before it writes it."""
    return convert(pristine("qwen3_moe"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
