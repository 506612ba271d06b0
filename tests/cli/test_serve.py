import socket

import pytest

from tests.checkpoints import write_checkpoint
from warpsmith.cli import main


def test_a_taken_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./absent", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on '127.0.0.1'" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--port", "70000"], ["--max-requests", "0"]])
def test_a_bad_flag_is_named(flags, capsys):
    assert main(["serve", "./absent", "--port", "0", *flags]) == 2
    assert flags[0] in capsys.readouterr().err


def test_a_model_without_a_tokenizer_is_refused(tmp_path, capsys):
    assert main(["serve", str(write_checkpoint(tmp_path, tokenizer=False)), "--port", "0"]) == 2
    assert "has no tokenizer" in capsys.readouterr().err
