import functools
import itertools
import time

import pytest
import torch

from warpsmith.measure import Timing, compare, host_cost

CPU = torch.device("cpu")


@pytest.fixture
def spend(monkeypatch):
    """A function that makes the wall clock move, which nothing else does."""
    elapsed = []
    monkeypatch.setattr("warpsmith.measure.timer._now", lambda: sum(elapsed))
    return elapsed.append


def test_contenders_take_turns_and_alternate_after_a_warm_up():
    log = []
    compare({name: [functools.partial(log.append, name)] for name in "abc"}, CPU, rounds=3)
    assert "".join(log) == "abc" + "abc" + "cba" + "abc"


def test_a_timing_is_for_one_call(spend):
    timings = compare({"two": [lambda: spend(1), lambda: spend(5)], "one": [lambda: spend(4)]}, CPU, rounds=2)
    assert timings == {"two": Timing((3, 3)), "one": Timing((4, 4))}


def test_a_slow_start_and_an_outlier_move_neither_median_nor_spread(spend):
    costs = iter([1000, 9, 10, 500, 11, 10])
    timing = compare({"only": [lambda: spend(next(costs))]}, CPU, rounds=5)["only"]
    assert (timing.median, timing.spread) == (10, 0.1)


def test_a_steady_drift_favours_nobody(spend):
    costs = itertools.count(100)
    timings = compare({name: [lambda: spend(next(costs))] for name in "ab"}, CPU)
    assert timings["a"].median == timings["b"].median


def test_timings_subtract_round_by_round():
    assert Timing((5, 9, 7)) - Timing((1, 5, 3)) == Timing((4, 4, 4))


def test_host_cost_is_of_one_call(spend):
    assert host_cost(lambda: spend(2), CPU).median == 2


@pytest.mark.gpu
def test_graph_replays_time_the_gpu_and_not_the_host():
    data = torch.rand(64 << 20, device="cuda")

    def read(times):
        time.sleep(0.05)
        for _ in range(times):
            data.sum()

    timings = compare({times: [functools.partial(read, times)] for times in (4, 8)}, data.device)
    assert timings[8].median < 0.05
    assert timings[8].median / timings[4].median == pytest.approx(2, rel=0.2)
