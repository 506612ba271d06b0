import itertools
import json
from collections import Counter
from pathlib import Path

from tests.optimizer.experiments import replay
from warpsmith.optimizer.ledger import Score
from warpsmith.optimizer.planner import Planner

NUMBERS = itertools.count(1)


def show(planner, problem, speedups, fraction=0.1, unit="memory", worker="w", direction="tune", duels=True, **fields):
    """An attempt that is faster than the leader wins its duel, if `duels`. Returns the last one's number."""
    for speedup in speedups:
        number, leader = next(NUMBERS), planner.states[problem].best
        figures = ("PASSED", 1.0, speedup, fraction, unit) if speedup else ("COMPILE_ERROR", *[None] * 4)
        score = Score(number, problem, worker, direction, "", "{}", 0, *figures, False, **fields)
        if speedup and (not leader or (duels and speedup > leader.speedup)):
            score = score._replace(lead=number, gain=leader and speedup / leader.speedup)
        planner.observe(score)
    return number


def test_an_untried_problem_comes_first_and_then_the_widest_gap():
    planner = Planner()
    show(planner, 1, [2], fraction=0.7)
    show(planner, 2, [2], fraction=0.1)
    assert planner.rank([1, 2, 3], "w") == [3, 2, 1]


def test_effort_follows_recent_gains_that_a_duel_confirmed():
    planner = Planner()
    show(planner, 1, [1, 1, 1, 9], duels=False)
    show(planner, 2, [1, 1.5, 1.5, 1.5])
    show(planner, 3, [1, 1, 1, 1.5])
    assert planner.rank([1, 2, 3], "w") == [3, 2, 1]


def test_effort_follows_the_share_of_the_time_that_is_left():
    planner = Planner()
    planner.shares = {1: 0.04, 2: 0.64, 3: 0.64}
    given = Counter()
    for _ in range(60):
        given[problem := planner.rank([1, 2, 3], "w")[0]] += 1
        show(planner, problem, [4 if problem == 3 else 1])
    assert given == {1: 8, 2: 35, 3: 17}


def test_where_time_is_short_a_cheap_attempt_comes_before_a_dear_one():
    planner = Planner()
    show(planner, 1, [1, 1], fraction=0.1, cost=100)
    show(planner, 2, [1, 1], fraction=0.2, cost=5)
    assert (planner.rank([1, 2], "w"), planner.rank([1, 2], "w", by_time=True)) == ([1, 2], [2, 1])


def test_one_workers_failures_do_not_deter_another():
    planner = Planner()
    show(planner, 1, [1] * 9, fraction=0.05, worker="search")
    show(planner, 2, [1], fraction=0.5, worker="search")
    assert (planner.rank([1, 2], "search"), planner.rank([1, 2], "model")) == ([2, 1], [1, 2])


def test_more_is_expected_of_a_worker_that_has_gained_elsewhere():
    planner = Planner()
    show(planner, 1, [1, 2, 4], worker="strong")
    show(planner, 2, [1, None, 1], worker="weak")
    assert planner.worth(3, "strong") > planner.worth(3, "new") > planner.worth(3, "weak")


def test_a_problem_is_left_once_it_is_at_the_limit_and_gains_no_more():
    planner = Planner()
    show(planner, 1, [3], fraction=0.97)
    assert planner.rank([1], "w") == [1]
    show(planner, 1, [3] * 8, fraction=0.97)
    assert planner.rank([1], "w") == []


def test_copies_of_a_worker_spread_over_problems_and_parents():
    planner = Planner()
    show(planner, 1, [1], fraction=0.01, kernel="first")
    show(planner, 1, [0.9], fraction=0.01, kernel="second")
    show(planner, 2, [1], fraction=0.9)
    planner.states[1].arms["w"].busy += 1
    planner.parent(1).busy += 1
    assert (planner.rank([1, 2], "w"), planner.parent(1).best.kernel) == ([2, 1], "second")


def test_another_kernel_is_the_parent_once_work_on_the_leader_keeps_failing():
    planner, parents = Planner(), []
    numbers = {kernel: show(planner, 1, [speedup], kernel=kernel) for kernel, speedup in (("a", 4), ("b", 3), ("c", 1))}
    for _ in range(30):
        parents.append(planner.parent(1).best.kernel)
        show(planner, 1, [None], parent=numbers[parents[-1]], kernel="broken")
    assert (parents[:5], set(parents)) == (["a"] * 5, {"a", "b"})


def test_a_duel_that_is_reported_late_does_not_unseat_a_newer_leader():
    planner = Planner()
    for number, lead in ((1, 2), (2, 1)):
        figures = "PASSED", 1.0, 1.0, 0.1, "memory", False
        planner.observe(Score(number, 1, "w", "tune", "", "{}", 0, *figures, kernel=f"kernel {number}", lead=lead))
    assert [kernel.best.number for kernel in planner.states[1].archive()] == [1, 2]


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


def test_a_direction_that_paid_on_one_problem_is_given_on_another():
    planner = Planner()
    show(planner, 1, [1, 2], direction="fuse")
    show(planner, 2, [1])
    assert planner.direct(2, "cuda", can_combine=False).name == "fuse"


def test_on_real_timings_with_nothing_to_gain_duels_crown_almost_nobody():
    table = json.loads(Path(replay.__file__).with_name("timings.json").read_text())
    policies = {name: replay.POLICIES[name] for name in ("the planner", "  less duels")}
    results = replay.replay(table, attempts=132, seeds=range(2), flat=True, policies=policies)
    with_duels, without = (sum(leads for _, leads in runs) for runs in results.values())
    assert with_duels <= 3 < 20 < without
