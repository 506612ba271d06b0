import itertools

from warpsmith.optimizer.ledger import Score
from warpsmith.optimizer.planner import Planner

NUMBERS = itertools.count(1)


def show(planner, problem, speedups, fraction=0.1, unit="memory", worker="w", direction="tune", note=""):
    for speedup in speedups:
        status, defines = "PASSED" if speedup else "COMPILE_ERROR", f'{{"BLOCK": {problem}}}'
        figures = (1.0, speedup, fraction, unit) if speedup else (None,) * 4
        planner.observe(Score(next(NUMBERS), problem, worker, direction, note, defines, 0, status, *figures, False))


def test_an_untried_problem_comes_first_and_then_the_widest_gap():
    planner = Planner()
    show(planner, 1, [2], fraction=0.7)
    show(planner, 2, [2], fraction=0.1)
    assert planner.rank([1, 2, 3], "w") == [3, 2, 1]


def test_effort_follows_recent_gains_and_leaves_what_has_stalled():
    planner = Planner()
    show(planner, 1, [1, 1.5, 1.5, 1.5, 1.5, 1.5], fraction=0.2)
    show(planner, 2, [1, 1, 1, 1, 1, 1.5], fraction=0.2)
    show(planner, 3, [1, None, 1.01, 0.9, None, 1, 1, 1, 1], fraction=0.05)
    assert planner.rank([1, 2, 3], "w") == [2, 1, 3]


def test_two_early_misses_are_no_stall():
    planner = Planner()
    show(planner, 1, [1, 1, 1], fraction=0.4)
    show(planner, 2, [1] * 20 + [1.05], fraction=0.1)
    assert planner.rank([1, 2], "w") == [1, 2]


def test_one_workers_failures_do_not_deter_another():
    planner = Planner()
    show(planner, 1, [1] * 9, fraction=0.05, worker="search")
    show(planner, 2, [1], fraction=0.5, worker="search")
    assert (planner.rank([1, 2], "search"), planner.rank([1, 2], "model")) == ([2, 1], [1, 2])


def test_a_problem_is_left_once_it_is_at_the_limit_and_gains_no_more():
    planner = Planner()
    show(planner, 1, [3], fraction=0.97)
    assert planner.rank([1], "w") == [1]
    show(planner, 1, [3] * 8, fraction=0.97)
    assert planner.rank([1], "w") == []


def test_copies_of_a_worker_spread_out():
    planner = Planner()
    show(planner, 1, [1], fraction=0.01)
    show(planner, 2, [1], fraction=0.9)
    planner.states[1].busy["w"] += 1
    assert planner.rank([1, 2], "w") == [2, 1]


def test_directions_suit_the_unit_and_the_language_and_wear_out():
    def directions(language, can_combine):
        planner, given = Planner(), []
        assert planner.direct(1, language, can_combine=False).name == "first kernel"
        show(planner, 1, [1], unit="matrix bf16")
        for _ in range(12):
            given.append(planner.direct(1, language, can_combine=can_combine).name)
            show(planner, 1, [1], direction=given[-1])
        return given

    assert directions("cuda", True)[:3] == ["tile", "pipeline", "ptx"]
    assert set(directions("cuda", True)) == {"vectorise", "pipeline", "tile", "fuse", "ptx", "combine"}
    assert set(directions("cpp", False)) == {"vectorise", "pipeline", "tile", "fuse"}


def test_what_paid_on_one_problem_reaches_the_others():
    planner, names = Planner(), {1: "norm", 2: "gemm", 3: "rope"}
    show(planner, 1, [1, 2], direction="fuse", note="one pass over the row")
    show(planner, 2, [1, 9], unit="matrix bf16", direction="ptx", note="wgmma")
    show(planner, 3, [1])
    alike, other = planner.lessons(3, names)
    assert alike == "norm (bound by memory) became 2.00× as fast by 'fuse': one pass over the row"
    assert "wgmma" in other
    assert planner.lessons(1, names) == (other,)
    assert planner.hints(3, names) == ({"BLOCK": 1}, {"BLOCK": 2})
    assert planner.direct(3, "cuda", can_combine=False).name == "fuse"
