import json

import pytest

from tests.checkpoints import write_checkpoint
from warpsmith.cli import main

CHATTY_PEER = """
import warpsmith as ws
print("loading")
tile_choices = lambda *sizes: print("choosing") or [None]
experts = lambda *inputs: ws.moe(*inputs[:-1])
"""


def test_json_alone_goes_to_stdout_and_the_plot_to_its_file(tmp_path, capsys):
    peer, picture = tmp_path / "chatty.py", tmp_path / "moe.png"
    peer.write_text(CHATTY_PEER)
    options = ["--tokens", "2, 1", "--no-peers", "--json", "--peer", str(peer), "--plot", str(picture)]
    assert main(["bench", "moe", "small", *options]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["size"], *row["scores"]) for row in rows] == [(n, "warpsmith", "chatty.py") for n in (1, 2)]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_report_for_each_format(capsys):
    assert main(["bench", "moe", "small", "--format", "iq4_xs, fp8", "--tokens", "1", "--no-peers", "--json"]) == 0
    subjects = [json.loads(line)["subject"] for line in capsys.readouterr().out.splitlines()]
    assert [subject.split()[-1] for subject in subjects] == ["IQ4_XS", "FP8_BLOCK"]


def test_decode_prints_a_table(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    assert main(["bench", "decode", str(folder), "--context", "8", "--no-peers"]) == 0
    out = capsys.readouterr().out
    assert "after prompts of 8 tokens" in out
    assert "batch experts limit warpsmith of limit" in " ".join(out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("moe qwen", "one of qwen3-30b"),
        ("moe --tokens 0", "--tokens is '0'"),
        ("moe --tokens 1,,2", "--tokens is '1,,2'"),
        ("moe --device tpu", "tpu"),
        ("moe --peer absent.py", "absent.py"),
        ("moe --plot table.txt", "table.txt"),
        ("moe --format Q8_0,Q3", "the format is 'Q3'"),
        ("moe small gpt-oss-20b --format Q4_K", "multiple of 256"),
        ("dequant --format IQ4_XS,bf16", "the format is BF16"),
        ("decode --quantize Q4_K", "Q4_K"),
        ("decode --batch -1", "--batch is '-1'"),
        ("decode ./absent", "absent"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
