import pytest

from warpsmith.judge.clock import Overhead, Reading, settle

MS = 1e-3


def reading(true, claimed=None, overhead=0.2, transfers=0.0):
    return Reading((true if claimed is None else claimed) * MS, (true + overhead) * MS, transfers * MS)


QUIET = Overhead.of([reading(0.01)] * 7)


def test_the_inner_clock_counts_where_it_agrees():
    assert QUIET.seconds(reading(5, overhead=0.3)) == 5 * MS


@pytest.mark.parametrize("claimed", [0, 0.001, 4.5, 1e300])
def test_the_judges_clock_counts_where_it_does_not(claimed):
    assert QUIET.seconds(reading(5, claimed)) == pytest.approx(5 * MS)


def test_a_round_shorter_than_the_margin_is_not_free():
    assert QUIET.seconds(reading(0.1, 1e-6)) == pytest.approx(0.1 * MS)
    assert QUIET.seconds(reading(0, 1e-9, overhead=0.1)) == pytest.approx(0.0025 * MS)


def test_work_done_while_the_judge_copies_is_charged():
    assert QUIET.seconds(reading(1, transfers=4)) == pytest.approx(5 * MS)


def test_noise_during_calibration_is_no_discount():
    noisy = Overhead.of([reading(0.01, overhead=overhead) for overhead in (0.2, 9, 4, 12, 7, 5, 8)])
    assert noisy.seconds(reading(5, 4)) == pytest.approx(5 * MS)


def test_a_few_disturbed_rounds_change_nothing():
    rounds = [reading(4)] * 9 + [reading(4, overhead=20)] * 3
    timing, note = settle(rounds, 4, [reading(1), reading(30), reading(30)], QUIET)
    assert (timing.median, note) == (1 * MS, None)


def test_a_batch_that_costs_what_one_call_does_was_pooled():
    timing, note = settle([reading(4)] * 12, 16, [reading(4)] * 3, QUIET)
    assert timing.median == 4 * MS
    assert "alone" in note
