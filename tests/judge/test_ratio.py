"""The statistics of a timing, on simulated rounds."""

import random

import pytest

from warpsmith.judge import Finding, Ratio

OVERHEAD, BIAS = 100e-6, 0.03


def rounds(seconds, generator, busy, count=12):
    """On a busy machine, a call often waits some milliseconds for a core."""
    waits = (generator.expovariate(300) * (generator.random() < busy) for _ in range(count))
    return [OVERHEAD + seconds * generator.gauss(1, 0.02) + wait for wait in waits]


@pytest.mark.parametrize("busy", [0, 0.3, 0.9])
@pytest.mark.parametrize("count", [6, 12, 24])
def test_equal_sides_seldom_differ_whatever_the_noise(busy, count):
    generator = random.Random(0)
    pairs = ([rounds(2e-3, generator, busy, count) for _ in range(2)] for _ in range(400))
    findings = [Ratio.of(ours, theirs, overhead=0, bias=0).finding for ours, theirs in pairs]
    assert max(findings.count(Finding.FASTER), findings.count(Finding.SLOWER)) <= 0.04 * len(findings)


@pytest.mark.parametrize(("factor", "finding"), [(1.2, "faster"), (1, "same"), (0.8, "slower")])
def test_a_real_difference_is_found_without_the_overhead(factor, finding):
    generator = random.Random(0)
    ratio = Ratio.of(rounds(4e-3, generator, 0), rounds(factor * 4e-3, generator, 0), OVERHEAD, BIAS)
    assert ratio.finding == finding
    assert ratio.low < factor < ratio.high
    assert ratio.value == pytest.approx(factor, rel=0.02)


@pytest.mark.parametrize("seconds", [3e-6, 100e-6, 300e-6, 10e-3])
def test_saving_the_whole_overhead_gains_nothing(seconds):
    ratio = Ratio.of([seconds] * 12, [seconds + 0.999 * OVERHEAD] * 12, OVERHEAD, BIAS)
    assert (ratio.value, ratio.finding is Finding.FASTER) == (1, False)


def test_a_control_that_misses_leaves_only_a_far_larger_gain():
    control = Ratio(1.2, 1.1, 1.3)
    assert Ratio(1.5, 1.4, 1.6).controlled_by(control).finding is Finding.INCONCLUSIVE
    assert Ratio(6, 5.4, 6.5).controlled_by(control) == Ratio(6, 5.4 / 1.2, 6.5 * 1.2)
    assert Ratio(1.5, 1.4, 1.6).controlled_by(Ratio(1.02, 0.9, 1.1)) == Ratio(1.5, 1.4, 1.6)


def test_one_failed_control_makes_the_mean_inconclusive():
    assert Ratio.mean([Ratio(2, 1.5, 3), Ratio(8, 6, 12)]).low == pytest.approx(3)
    assert Ratio.mean([Ratio(2, 1.5, 3), Ratio(2, 1.5, 3, control_held=False)]).finding is Finding.INCONCLUSIVE


def test_a_workload_that_is_too_quick_for_the_clock_hides_no_gain_on_another():
    quick = Ratio.of([1.5 * OVERHEAD] * 12, [1.9 * OVERHEAD] * 12, OVERHEAD, BIAS)
    assert (quick.value, quick.finding, Ratio.mean([quick]).finding) == (1, "inconclusive", "inconclusive")
    assert Ratio.mean([quick, Ratio(1.21, 1.1, 1.3)]).finding is Finding.FASTER
