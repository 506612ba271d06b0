import sys

import pytest

from tests.judge.cases import WRITING, python, write_problem
from warpsmith.judge import Status, Verdict
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing
from warpsmith.optimizer.evaluator import EvalRequest, Evaluator, outcome_of
from warpsmith.optimizer.task import Proposal


@pytest.mark.parametrize(
    ("candidate", "baseline", "speedup"),
    [
        pytest.param((1, 1, 1), (2, 2, 2), 2, id="both steady"),
        pytest.param((1, 1, 1), (20, 2, 20), 2, id="the baseline held up"),
        pytest.param((5, 1, 5), (20, 2, 20), 2, id="both held up"),
        pytest.param((4, 1, 4), (2, 2, 2), 0.5, id="a candidate that is quick only once"),
    ],
)
def test_a_disturbed_timing_earns_no_speedup(candidate, baseline, speedup):
    performance = Performance(Timing(candidate), Timing(baseline), resolution=0, captured=False)
    names = {"problem": "p", "solution": "s", "workload": {}, "hardware": "h", "libraries": {}}
    assert outcome_of([Verdict(**names, status=Status.PASSED, performance=performance)]).speedup == speedup


def test_an_attempt_must_write_in_place_what_its_baseline_does(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # which an evaluator redirects
    evaluator, skipping = (
        Evaluator("cpu", "preferred"),
        python("def run(x, weight): return x[:1].expand_as(x) * weight"),
    )
    with evaluator._judge:
        outcome = evaluator.evaluate(
            EvalRequest(write_problem(tmp_path, WRITING), Proposal(skipping), None, libraries=True)
        )
    assert outcome.status is Status.INCORRECT_NUMERICAL
    assert "should clone the input first" in outcome.reason
