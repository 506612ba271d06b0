"""The cases and the tiles that the search may try, by the judge's standard."""

import itertools

import pytest

from tests.optimizer.autotune import sweep
from warpsmith.errors import DeviceError
from warpsmith.judge.plan import make_plan
from warpsmith.optimizer.autotune.cases import Attention, DecodeAttention, LatentAttention, Linear, Moe, base
from warpsmith.optimizer.autotune.problem import with_config

every_kind = pytest.mark.parametrize(
    "case",
    [
        Linear(rows=(8, 4), width=32, format=("Q8_0", "F32"), norm=True),
        Linear(rows=8, width=32, format="F16", tokens=2),
        Moe(experts=4, top_k=2, hidden=64, inner=32, format=("MXFP4", "MXFP4", "FP8"), norm=True),
        Moe(experts=16, top_k=2, hidden=32, inner=16, shared=32, tokens=2),
        Moe(experts=1, top_k=1, hidden=32, inner=16, norm=True, tokens=(1, 3)),
        DecodeAttention(heads=4, kv_heads=2, width=64, keys=40, tokens=2, kv_cache="fp8"),
        LatentAttention(heads=2, rank=64, rotated=16, keys=40, tokens=2),
        Attention(heads=4, kv_heads=2, width=64, keys=40, tokens=20, sequences=2, paged=True),
    ],
    ids=lambda case: case.kind,
)


@every_kind
def test_a_case_passes_the_kernels_and_fails_an_error_of_a_tenth(place, case):
    problem = sweep.targets_of([case], place)[-1].problem
    run = with_config(problem.kernel, problem.key, {}, {})
    assert sweep.fault(problem, run, place) is None
    assert "off by more than" in sweep.fault(problem, lambda *inputs: [1.1 * y for y in run(*inputs)], place)


@every_kind
def test_a_case_may_be_timed_as_a_graph(place, case):
    problem = sweep.targets_of([case], place)[-1].problem
    assert all(make_plan(problem, workload, place).capturable for workload in problem.workloads)


@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_decode_attention_writes_its_caches_as_the_optimizer_demands(place, kv_cache):
    case = DecodeAttention(heads=4, kv_heads=2, width=128, keys=40, tokens=4, kv_cache=kv_cache)
    problem = sweep.targets_of([case], place)[-1].problem
    [workload] = problem.workloads
    standards = make_plan(problem, workload, place).updates.values()
    for seed in range(4):
        before, ours, exact = (problem.draw(workload, place, seed) for _ in range(3))
        with_config(problem.kernel, problem.key, {}, {})(*ours)
        problem.reference(workload, place)(*exact)
        for standard, unwritten, got, true in zip(standards, before[2:4], ours[2:4], exact[2:4], strict=True):
            assert standard.check(got[None], true[None])[1] is None
            assert standard.check(unwritten[None], true[None])[1]


def test_no_two_steps_read_one_expert_and_every_draw_reads_as_many(place):
    case = Moe(experts=64, top_k=4, hidden=8, inner=8)
    draws = [case.draw(base.RandomInputs(place, seed), 5)[1] for seed in range(4)]
    assert {len(ids.unique()) for ids in draws} == {case.work(5).read_bytes / (3 * 8 * 8 * 2)}
    assert all(len(ids.unique()) == len(ids) * len(ids[0].unique()) for ids in draws)
    assert len({tuple(ids.flatten().tolist()) for ids in draws}) == 4


@pytest.mark.parametrize(("kernel", "entry"), [("skinny_linear", {"rows": 5}), ("gemv_linear", {"rows": 2})])
def test_a_solution_whose_tiles_were_not_used_fails(place, kernel, entry):
    [target] = sweep.targets_of([Linear(rows=8, width=32, format="F16", tokens=2)], place)
    with pytest.raises(DeviceError, match="did not run"):
        sweep.fault(target.problem, with_config(kernel, target.problem.key, entry, {}), place)


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep.PLAIN, ids=lambda case: case.kind)
def test_varied_tiles_give_right_answers(place, monkeypatch, case):
    """Each takes a compilation, so these are the three that differ most. sweep.py, run by hand, covers every value."""
    monkeypatch.setattr(base, "_MAX_STEPS", 1)
    for target in sweep.targets_of([case], place):
        verdicts = list(itertools.islice(sweep.sweep(target, place, together=1), 3))
        assert len(verdicts) > 1
        assert [(entry, fault) for entry, fault in verdicts if fault] == []
