import pytest
import torch

from warpsmith import jit, measure
from warpsmith.measure import Unit, Work, ceilings, limit

CPU = torch.device("cpu")


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The units measured so far, on a device of round figures with an empty cache."""
    units = []
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(ceilings, "_measure", lambda unit, device: units.append(unit) or 1000.0)
    as_a_new_process()
    yield units
    as_a_new_process()


def as_a_new_process():
    ceilings._highest.cache_clear()


def test_the_slowest_unit_binds_and_only_those_in_use_are_measured_once(measured):
    for special, unit in [(100, Unit.MEMORY), (900, Unit.SPECIAL)]:
        light = measure.speed_of_light(Work(300, 200, {Unit.SPECIAL: special}, necessary_bytes=1 << 40), CPU)
        assert (light.unit, light.seconds, light.impossible_seconds) == (unit, max(0.5, special / 1000), None)
    assert measured == [Unit.MEMORY, Unit.SPECIAL]
    assert measure.speed_of_light(Work(), CPU).seconds == 0


def test_a_damaged_ceiling_or_one_of_another_format_is_measured_again(measured, monkeypatch, tmp_path):
    measure.ceiling(Unit.VECTOR, CPU)
    next(tmp_path.iterdir()).write_bytes(b"cut")
    as_a_new_process()
    assert measure.ceiling(Unit.VECTOR, CPU) == 1000
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.setattr(ceilings, "FORMAT_VERSION", ceilings.FORMAT_VERSION + 1)
    monkeypatch.setattr(ceilings, "_measure", lambda unit, device: measured.append(unit) or 500.0)
    as_a_new_process()
    assert measure.ceiling(Unit.VECTOR, CPU) == 500
    assert len(measured) == 3


def test_a_ceiling_from_a_busy_machine_is_not_kept_for_ever(measured, monkeypatch):
    rates, seen = iter([250.0, 1000.0, 600.0]), []
    monkeypatch.setattr(ceilings, "_measure", lambda unit, device: next(rates))
    for _ in range(4):
        as_a_new_process()
        seen.append(measure.ceiling(Unit.VECTOR, CPU))
    assert seen == [250, 1000, 1000, 1000]


@pytest.mark.parametrize(
    ("necessary", "datasheet", "expected"),
    [(450, 2000, 0.2), (50, 2000, None), (450, 900, None), (450, None, None)],
)
def test_impossible_is_what_no_cache_could_hold_over_the_datasheet(
    measured, monkeypatch, necessary, datasheet, expected
):
    monkeypatch.setattr(limit, "cache_bytes", lambda device: 50)
    monkeypatch.setattr(limit, "datasheet_bandwidth", lambda device: datasheet)
    assert measure.impossible_seconds(Work(necessary_bytes=necessary), CPU) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("seconds", "baseline", "score"), [(2, 6, 1), (6, 6, 0.5), (14, 6, 0.25), (1, 2.5, 1), (3, 2, 0), (3, 1, 0)]
)
def test_the_score(seconds, baseline, score):
    assert measure.sol_score(seconds, baseline, 2) == score


@pytest.mark.parametrize("special", [False, True])
def test_the_arithmetic_kernel_takes_every_step(device, special):
    sums = torch.full((512,), torch.nan, device=device)
    ceilings.run_chains(jit.gpu_for(device), sums, special=special, rounds=2)
    chains = (torch.arange(512)[:, None] % 32 + torch.arange(ceilings.CHAINS)).float()
    for _ in range(2 * ceilings.STEPS):
        chains = torch.exp2(-chains) if special else chains + 1
    torch.testing.assert_close(sums.cpu(), chains.sum(1))


@pytest.mark.parametrize("unit", Unit)
def test_every_ceiling_is_in_units_a_second(unit):
    assert 1e7 < measure.ceiling(unit, jit.resolve_device()) < 1e17


@pytest.mark.gpu
def test_the_datasheet_is_a_little_above_the_measured_bandwidth():
    device = jit.resolve_device()
    assert 0.7 < measure.ceiling(Unit.MEMORY, device) / measure.datasheet_bandwidth(device) < 1


@pytest.mark.gpu
def test_an_honest_kernel_is_never_impossible():
    x, redrawn = torch.randn(2, 1 << 14, 1 << 13, device="cuda")
    light = measure.speed_of_light(measure.count_work(lambda x: x.sum(-1), [x], [redrawn]), x.device)
    seconds = measure.compare({"sum": [lambda: x.sum(-1)]}, x.device)["sum"].median
    assert 0.3 * seconds < light.impossible_seconds < seconds
