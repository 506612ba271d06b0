import json

import pytest

from warpsmith.bench import plot, table
from warpsmith.bench.report import Machine, Report, Row, Score
from warpsmith.errors import FileError

MACHINE = Machine("A card", 2e12, {"torch": "2.13.0"})
LAYER = Report(
    "A layer",
    "tokens",
    "microseconds",
    MACHINE,
    [
        Row(1, 8, 20, {"warpsmith": Score(25, 0.01, 0.002), "[peer]": Score(50, 0.03, 0.004)}, 18),
        Row(2, 15.5, 40, {"warpsmith": Score(44, 0.02, 0.001)}, 19),
    ],
    notes=["A note."],
)
MODEL = Report(
    "A model",
    "batch",
    "tokens a second",
    MACHINE,
    [Row(1, None, 500, {"warpsmith": Score(400, 0.01), "peer": Score(100, 0.02)}, step_over_graph=1.012)],
    memory={"weights": 61_000_000_000, "kv_cache": 30_000_000, "other": 900_000_000},
)


def lines(report):
    return [" ".join(line.split()) for line in table.render(report).splitlines()]


def test_a_table_of_times():
    assert {
        "A card, reading 2,000 GB/s",
        "tokens experts floor warpsmith of floor [peer] host",
        "1 8.0 20.0 25.0 80% 50.0 (2.00×) 18.0",
        "2 15.5 40.0 44.0 91% 19.0",
        "spread 2.0% 3.0%",
        "error 0.0010-0.0020 0.0040",
        "A note.",
    } <= set(lines(LAYER))


def test_a_table_of_rates():
    assert {
        "batch limit warpsmith of limit peer step/graph",
        "1 500.0 400.0 80% 100.0 (4.00×) 1.012×",
        "GPU memory: 61.00 GB of weights, 0.03 GB of KV cache, 0.90 GB of all else.",
    } <= set(lines(MODEL))
    assert "error" not in table.render(MODEL)


def test_json_is_one_line_with_every_figure():
    [line] = LAYER.to_json().splitlines()
    assert json.loads(line)["rows"][1] == {
        "size": 2,
        "distinct_experts": 15.5,
        "limit": 40,
        "scores": {"warpsmith": {"value": 44, "spread": 0.02, "error": 0.001, "peak_bytes": None}},
        "host_microseconds": 19,
        "step_over_graph": None,
        "offloading": None,
    }


def test_a_plot_shows_every_report_and_contender(tmp_path):
    plot.save([LAYER, MODEL], tmp_path / "both.svg")
    drawn = (tmp_path / "both.svg").read_text()
    assert all(text in drawn for text in ("A layer", "A model", "[peer]", "share of the floor", "share of the limit"))


@pytest.mark.parametrize(("name", "message"), [("plot.txt", "image type"), ("absent/plot.png", "no folder")])
def test_a_bad_destination_is_refused_beforehand(tmp_path, name, message):
    with pytest.raises(FileError, match=message):
        plot.check_destination(tmp_path / name)
