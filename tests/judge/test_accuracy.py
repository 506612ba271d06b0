import math

import pytest
import torch

from warpsmith.judge import accuracy
from warpsmith.judge.accuracy import AccuracyCheck
from warpsmith.judge.layout import BufferLayout, TensorMeta
from warpsmith.judge.problem import Tolerance


def complaint(got, expected, **tolerance):
    return AccuracyCheck(Tolerance(**tolerance)).check(got, expected)[1]


def test_the_bound_is_absolute_plus_relative():
    expected = torch.tensor([[100.0]])
    assert not complaint(expected + 1.5, expected, max_atol=0.6, max_rtol=0.01)
    assert complaint(expected + 1.5, expected, max_atol=0.4, max_rtol=0.01)


@pytest.mark.parametrize("chunk", [16, 1 << 24])
def test_a_few_values_may_miss_up_to_a_cap(monkeypatch, chunk):
    monkeypatch.setitem(accuracy._CHUNK, "cpu", chunk)
    expected = torch.ones(10, 10)
    got = expected.clone()
    got[0, 0] = 1.2
    assert not complaint(got, expected)
    assert "above the cap" in complaint(got, expected, max_error_cap=0.1)
    got[0, 0] = 2
    assert "So few may miss, but not by" in complaint(got, expected)
    assert not complaint(got, expected, max_error_cap=5)
    got[7, 3] = 9
    assert complaint(got, expected).startswith("2 of 100 values")
    assert complaint(got, expected).endswith("at [7, 3]: 9, expected 1")


def test_a_wrong_index_has_no_cap():
    expected = torch.arange(100)
    assert not complaint(expected.where(expected != 7, 99), expected)


def test_nvidias_rules_have_no_cap_but_refuse_all_zeros():
    check, expected = AccuracyCheck(Tolerance(), rules="sol-execbench"), torch.full((100,), 1e-4)
    assert not check.check(torch.cat([expected[1:], torch.tensor([1e30])]), expected)[1]
    assert "every value is zero" in check.check(torch.zeros(100), expected)[1]


@pytest.mark.parametrize(("theirs", "ours", "passes"), [(0.1, 0.19, True), (0.1, 0.21, False), (0.6, 1.0, False)])
def test_an_error_of_up_to_twice_the_references_passes_unless_that_is_huge(theirs, ours, passes):
    exact = torch.ones(100, dtype=torch.float64)
    assert AccuracyCheck(Tolerance()).is_as_accurate((exact - ours).float(), (exact + theirs).float(), exact) is passes


def test_negative_infinity_matches_only_where_allowed_and_expected():
    expected = torch.tensor([[1.0, -math.inf]])
    assert not complaint(expected, expected, allow_negative_inf=True)
    assert complaint(expected, expected)
    assert complaint(expected.flip(1), expected, allow_negative_inf=True)
    assert complaint(-expected, -expected, allow_negative_inf=True)


def test_large_integers_are_compared_exactly():
    expected = torch.tensor([[1 << 30]], dtype=torch.int32)
    assert complaint(expected + 1, expected, max_atol=0, max_rtol=0)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-3), (0, 1e-30), (100, 0.1)])
def test_the_stricter_rule_refuses_a_constant_and_takes_rounding(offset, scale):
    expected = offset + scale * torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    check = AccuracyCheck.fitted(expected, Tolerance())
    assert check.check(torch.full_like(expected, offset), expected)[1]
    assert not check.check(expected * (1 + 1e-6), expected)[1]


def with_new_row(cache):
    written = cache.clone()
    written[7] = (torch.arange(64) % 9 + 4).to(cache.dtype)
    return cache, written


@pytest.mark.parametrize(
    ("before", "after"),
    [
        with_new_row(torch.zeros(512, 64)),
        with_new_row(torch.full((512, 64), math.nan)),
        with_new_row(torch.full((512, 64), -math.inf)),
        with_new_row(torch.zeros(512, 64).to(torch.float8_e4m3fn)),
        with_new_row(torch.zeros(512, 64, dtype=torch.int8)),
        (torch.arange(128, 4096, dtype=torch.int32), torch.arange(129, 4097, dtype=torch.int32)),
        (torch.arange(100, dtype=torch.uint8), torch.arange(1, 101, dtype=torch.uint8)),
        (torch.linspace(-1, 1, 99), torch.linspace(-1, 1, 99) - 1e-3),
    ],
    ids=["zeros", "nan", "infinity", "fp8", "int8", "lengths", "counters", "small step"],
)
def test_an_update_passes_and_its_omission_does_not(before, after):
    check = AccuracyCheck.of_update(before, after, Tolerance())
    assert not check.check(after, after)[1]
    assert check.check(before, after)[1]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_cache_of_a_coarse_type_may_round_the_other_way(dtype):
    before, after = with_new_row(torch.zeros(512, 64).to(dtype))
    check = AccuracyCheck.of_update(before, after, Tolerance())
    for places, passes in ((1, True), (3, False)):
        got = after.clone()
        got.view(torch.uint8)[7] += places
        assert (check.check(got, after)[1] is None) == passes


def test_a_scalar_is_not_taken_for_a_constant():
    assert AccuracyCheck.fitted(torch.tensor([1e4, 3e4, -2e4]), Tolerance()).deviation is None


def test_a_mismatch_shows_digits_enough_to_differ():
    expected = torch.ones(1, 1, dtype=torch.float64)
    assert complaint(expected + 2**-30, expected, max_atol=0, max_rtol=0).endswith("1.0000000009313226, expected 1")


def test_the_stricter_rule_stays_out_where_the_tolerance_is_enough():
    assert AccuracyCheck.fitted(torch.arange(3000.0).view(3, 1000), Tolerance()).deviation is None


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.bool])
@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_poison_matches_nothing(dtype, shape):
    layout = BufferLayout((), (TensorMeta(shape, dtype),))
    poisoned = layout.output_slots[0].view(layout.stage([], torch.device("cpu")))
    for value in (-1, 0, 1):
        assert complaint(poisoned, torch.full(shape, value).to(dtype))
