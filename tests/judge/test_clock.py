import pytest

from warpsmith.judge.clock import Overhead, RoundTimes, baseline_timing, drifted, single_call_timing, solution_timing

MS = 1e-3


def times(true, claimed=None, overhead=0.2, transfers=0.0):
    return RoundTimes((true if claimed is None else claimed) * MS, (true + overhead) * MS, transfers * MS)


QUIET = Overhead.of([times(0.01)] * 7)


def test_the_inner_clock_counts_where_it_agrees():
    assert QUIET.seconds(times(5, overhead=0.3)) == 5 * MS


@pytest.mark.parametrize("claimed", [0, 0.001, 4.5, 1e300])
def test_the_judges_clock_counts_where_it_does_not(claimed):
    assert QUIET.seconds(times(5, claimed)) == pytest.approx(5 * MS)


def test_a_round_shorter_than_the_margin_is_not_free():
    assert QUIET.seconds(times(0.1, 1e-6)) == pytest.approx(0.1 * MS)
    assert QUIET.seconds(times(0, 1e-9, overhead=0.1)) == pytest.approx(0.0025 * MS)


def test_work_done_while_the_judge_copies_is_charged():
    assert QUIET.seconds(times(1, transfers=4)) == pytest.approx(5 * MS)


def test_noise_during_calibration_is_no_discount():
    noisy = Overhead.of([times(0.01, overhead=overhead) for overhead in (0.2, 9, 4, 12, 7, 5, 8)])
    assert noisy.seconds(times(5, 4)) == pytest.approx(5 * MS)


def test_calibration_goes_on_until_it_has_seen_undisturbed_rounds():
    overheads = iter([9, 4, 12, 7, 20, 15, 30, 0.2, 8, 0.21, 0.22])
    assert Overhead.measured(lambda: times(0.01, overhead=next(overheads))).least == pytest.approx(0.2 * MS)


def test_a_few_disturbed_rounds_change_nothing():
    rounds = [times(4)] * 9 + [times(4, overhead=20)] * 3
    timing, note = solution_timing(rounds, 4, QUIET)
    assert (timing.median, note) == (1 * MS, None)


def test_an_overhead_that_has_grown_is_told_from_a_lie_and_from_a_stray_round():
    """An H100's figures: a batch of 0.09 ms, an overhead of 1.9 ms, and 0.39 ms more of it after calibration."""
    overhead = Overhead.of([times(0.01, overhead=1.9)] * 7)
    usual, late, lie = times(0.09, overhead=2.0), times(0.09, overhead=2.29), times(4, 0.09, overhead=2.0)
    assert drifted([usual] * 9 + [late] * 3, overhead)
    assert not drifted([usual] * 10 + [late] * 2, overhead)
    assert not drifted([lie] * 12, overhead)


def test_a_batch_that_costs_what_one_call_does_was_pooled():
    assert single_call_timing(lambda: times(4), 4 * MS / 16, QUIET).median == 4 * MS


def test_one_quick_call_shows_that_nothing_was_pooled():
    rounds = iter([times(1, overhead=30)] * 10 + [times(1.2)])
    assert single_call_timing(rounds.__next__, 1 * MS, QUIET) is None


def test_noise_in_the_judges_clock_does_not_slow_the_baseline():
    disturbed, silent = RoundTimes(30e-6, 1.0, 0.0), RoundTimes(0.0, 1.0, 0.0)
    assert solution_timing([disturbed] * 2, 1, QUIET)[0].median > 0.9
    assert baseline_timing([disturbed] * 2, 1, QUIET).median == 30e-6
    assert baseline_timing([silent] * 2, 1, QUIET).median > 0.9
