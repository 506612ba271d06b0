import json

import pytest

from tests.judge.cases import REFERENCE, write_problem
from warpsmith.cli import main
from warpsmith.judge import Judge, Status, Verdict
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing


@pytest.fixture
def judged(tmp_path, capfd):
    def judged(source, *options):
        write_problem(tmp_path / "gate", rows=(1, 2))
        (tmp_path / "mine.py").write_text(source)
        code = main(["judge", str(tmp_path / "gate"), str(tmp_path / "mine.py"), *options])
        return code, *capfd.readouterr()

    return judged


def test_json_is_one_trace_a_workload_and_nothing_else(judged):
    code, out, _ = judged(f"print('noise')\n{REFERENCE}", "--json", "--size", "columns=64")
    traces = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert [(t["definition"], t["solution"], t["workload"]["axes"]["rows"]) for t in traces] == [
        ("gate", "mine", 1),
        ("gate", "mine", 2),
    ]
    evaluation = traces[0]["evaluation"]
    times = evaluation["performance"]
    assert evaluation["status"] == "PASSED"
    assert evaluation["correctness"]["max_absolute_error"] < 1e-5
    assert times["speedup_factor"] == pytest.approx(times["reference_latency_ms"] / times["latency_ms"])
    assert evaluation["warpsmith"]["sol_fraction"] > 0
    assert "noise" in evaluation["log"]


def test_the_table_shows_each_verdict_and_where_it_went_wrong(judged):
    code, out, _ = judged("def run(x, weight):\n print('\\x1b[2J')\n y = x.tanh() * weight\n y[1:, 5] += 3\n return y")
    assert code == 1
    assert "1  PASSED" in out
    assert "2  INCORRECT_NUMERICAL" in out
    assert "#2: output 0: 1 of 2048 values" in out
    assert "at [1, 5]" in out
    assert "\x1b" not in out


def test_the_table_doubts_a_speed_up_when_either_time_is_unsteady(judged, monkeypatch):
    steady, unsteady = Timing((1.0, 1.0, 1.1, 1.0)), Timing((1.0, 9.0, 1.1, 8.0))
    alike = {"problem": "gate", "solution": "mine", "workload": {"axes": {}}, "hardware": "", "libraries": {}}
    verdicts = [
        Verdict(**alike, status=Status.PASSED, performance=Performance(ours, theirs, 0.0, False))
        for ours, theirs in [(steady, steady), (unsteady, steady), (steady, unsteady)]
    ]
    monkeypatch.setattr(Judge, "judge", lambda *_: verdicts)
    code, out, _ = judged(REFERENCE)
    assert code == 0
    assert "  #2 #3: warning: times spread by over 25%" in out


def test_a_baseline_that_does_not_build_keeps_the_compilers_lines(judged, tmp_path):
    (tmp_path / "rival.cpp").write_text("void run() { undeclared; }")
    code, out, error = judged(REFERENCE, "--baseline", str(tmp_path / "rival.cpp"), "--device", "cpu")
    assert (code, out) == (1, "")
    assert "the baseline does not build" in error
    assert any(line.endswith("| void run() { undeclared; }") and "error" not in line for line in error.splitlines())


@pytest.mark.parametrize(
    "option", ["--size=rows", "--size=depth=4", "--timeout=0", "--memory=nan", "--device=tpu", "--baseline=absent.py"]
)
def test_a_bad_option_is_one_line(judged, option):
    code, out, error = judged(REFERENCE, option)
    assert (code, out, error.count("\n")) == (2, "", 1)
