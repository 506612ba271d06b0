import sys

from tests.judge.cases import WRITING, python, write_problem
from warpsmith.judge import Status
from warpsmith.optimizer.station import Order, Station
from warpsmith.optimizer.task import Proposal


def test_an_attempt_must_write_in_place_what_its_baseline_does(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # which a station redirects
    station, skipping = Station("cpu"), python("def run(x, weight): return x[:1].expand_as(x) * weight")
    with station._judge:
        outcome = station.evaluate(Order(write_problem(tmp_path, WRITING), Proposal(skipping), None, libraries=True))
    assert outcome.status is Status.INCORRECT_NUMERICAL
    assert "should clone the input first" in outcome.reason
