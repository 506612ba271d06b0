import pytest

from tests.checkpoints import VOCABULARY, edit_json, write_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def terse_folder(tmp_path_factory):
    """One token in twenty ends an answer."""
    folder = write_checkpoint(tmp_path_factory.mktemp("terse"))
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, VOCABULARY, 20)))
    return folder
