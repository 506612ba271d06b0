import json

import pytest

from tests.judge.cases import REFERENCE, write_problem
from warpsmith.cli import main
from warpsmith.judge import Judge, Ratio, Status, Verdict, session, timing
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing


@pytest.fixture(scope="module")
def fork_server():
    """One for all the commands, since each would import PyTorch again."""
    with Judge() as judge:
        yield judge._fork_server


@pytest.fixture
def judged(tmp_path, capfd, monkeypatch, fork_server):
    monkeypatch.setattr(session, "ForkServer", lambda *_, **__: fork_server)
    monkeypatch.setattr(fork_server, "close", lambda: None)
    monkeypatch.setattr(timing, "_SLOW_SECONDS", 0)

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
    assert evaluation["warpsmith"]["speedup_low"] < times["speedup_factor"] < evaluation["warpsmith"]["speedup_high"]
    assert evaluation["warpsmith"]["finding"] in ("same", "inconclusive")
    assert evaluation["warpsmith"]["sol_fraction"] > 0
    assert "noise" in evaluation["log"]


def test_the_table_shows_each_verdict_and_where_it_went_wrong(judged):
    code, out, _ = judged("def run(x, weight):\n print('\\x1b[2J')\n y = x.tanh() * weight\n y[1:, 5] += 3\n return y")
    assert code == 1
    assert "1   PASSED" in out
    assert "2   INCORRECT_NUMERICAL" in out
    assert "#2: output 0: 1 of 2048 values" in out
    assert "at [1, 5]" in out
    assert "\x1b" not in out
    assert "??" not in out


def test_a_verdict_is_printed_before_the_next_is_known(judged, monkeypatch, capfd):
    alike = {"problem": "gate", "solution": "mine", "workload": {"axes": {}}, "hardware": "", "libraries": {}}

    def verdicts(*_, **__):
        for ratio in (Ratio(2, 1.8, 2.2), Ratio(2, 1.8, 2.2, control_held=False)):
            times = Timing((1.0, 1.0)), Timing((2.0, 2.0))
            yield Verdict(**alike, status=Status.PASSED, performance=Performance(*times, ratio, 0.0, False))
            printed.append(capfd.readouterr().out.splitlines()[-1])

    printed = []
    monkeypatch.setattr(Judge, "verdicts", verdicts)
    code, out, _ = judged(REFERENCE)
    assert code == 0
    assert [row.split()[6:] for row in printed] == [
        ["2.00×", "1.80", "to", "2.20", x] for x in ("faster", "inconclusive")
    ]
    assert out.split()[:2] + out.split()[-1:] == ["geometric", "mean", "inconclusive"]


def test_build_only_runs_nothing_and_check_only_times_nothing(judged):
    assert judged("def run(x, weight): return x", "--build-only")[:2] == (0, "mine builds\n")
    code, _, error = judged("def run(x, weight): return (", "--build-only")
    assert (code, "SyntaxError" in error) == (1, True)
    code, out, _ = judged(REFERENCE, "--check-only")
    assert (code, out.count("PASSED"), "speed-up" in out) == (0, 2, False)
    assert judged(REFERENCE, "--check-only", "--build-only")[0] == 2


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
