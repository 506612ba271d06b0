import pytest

from warpsmith.judge import Status, Verdict
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing
from warpsmith.optimizer.station import outcome_of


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
