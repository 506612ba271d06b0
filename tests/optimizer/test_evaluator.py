import sys

from tests.judge.cases import WRITING, python, write_problem
from warpsmith.judge import Status
from warpsmith.optimizer.evaluator import EvalRequest, Evaluator
from warpsmith.optimizer.task import Proposal


def test_an_attempt_must_write_in_place_what_the_reference_does(tmp_path, monkeypatch):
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
    assert "declare it as scratch" in outcome.reason
