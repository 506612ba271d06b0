import functools
import shutil

import pytest

from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A family's checkpoint, written once and never to be changed."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def folder(pristine, tmp_path):
    """A Qwen3-MoE checkpoint that the test may damage."""
    return shutil.copytree(pristine("qwen3_moe"), tmp_path / "model")
