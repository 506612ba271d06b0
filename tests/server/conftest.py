import pytest

from tests.checkpoints import write_checkpoint
from tests.server.helpers import load, serving


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(folder):
    with serving(load(folder, 512)) as client:
        yield client
