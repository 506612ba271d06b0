import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.optimizer.workers.bench import Coordinator, failing, lesson, passing, task
from warpsmith.errors import FileError
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.knobs import Knob, knobs_of, overridable, with_defaults
from warpsmith.optimizer.settings import SearchSettings
from warpsmith.optimizer.task import Attempt, Exhausted, Proposal
from warpsmith.optimizer.workers import make_workers


def cpp(source, name="start.cpp"):
    return solution_from_source(name, source)


def python(source):
    return solution_from_source("start.py", source + "\ndef run(x): ...")


SMALL = cpp("#define A 2  // knob: 1, 2, 4\n#define B 0  // knob: 0, 1\n")


@pytest.fixture
def worker(tmp_path):
    return make_workers(SearchSettings(), tmp_path)[0]


def test_knobs_are_read_from_comments():
    kernel = cpp(
        "#define A 8 // knob: 16, 4\n  # define T float  //knob: float, ws::bfloat16\n// #define C 1 // knob: 2"
    )
    assert knobs_of(kernel) == (Knob("A", 8, (4, 8, 16)), Knob("T", "float", ("float", "ws::bfloat16")))
    assert knobs_of(python("MODE: str = 'a'  # knob: 'a', 'b'")) == (Knob("MODE", "a", ("a", "b")),)


@pytest.mark.parametrize(
    "kernel",
    [
        cpp("\nconstexpr int a = 1;  // knob: 1, 2"),
        cpp("\n#define A 1  // knob: 1 2"),
        cpp("\n#define A 1  // knob:"),
        cpp("#define A 1  // knob: 1, 2\n#define A 1  // knob: 1, 3"),
        python("\nA = 1  # knob: 1, two"),
        python("if True:\n    A = 1  # knob: 1, 2"),
    ],
)
def test_a_bad_knob_names_its_line(kernel):
    with pytest.raises(FileError, match=r"start\.\w+, line 2: .* should"):
        knobs_of(kernel)


def test_a_macro_is_guarded_once_and_its_value_can_be_written_back():
    guarded = overridable(SMALL)
    assert guarded.sources[0].content.startswith("#ifndef A\n#define A 2  // knob: 1, 2, 4\n#endif\n")
    assert overridable(guarded) == guarded
    assert [knob.default for knob in knobs_of(with_defaults(guarded, {"A": 4}))] == [4, 0]


def test_each_setting_is_tried_once_across_restarts(tmp_path):
    coordinator = Coordinator()
    for seed in range(3):
        coordinator.turn(make_workers(SearchSettings(), tmp_path)[0], starts=(SMALL,), attempts=2, seed=seed)
    assert coordinator.proposals[0].defines == {"A": 2, "B": 0}
    assert len({tuple(proposal.defines.values()) for proposal in coordinator.proposals}) == 6
    with pytest.raises(Exhausted):
        coordinator.turn(make_workers(SearchSettings(), tmp_path)[0], starts=(SMALL,))


def test_results_steer_the_search(worker):
    kernel = cpp("".join(f"#define {name} 0  // knob: {', '.join(map(str, range(20)))}\n" for name in "AB"))

    def distance(proposal):
        return math.dist(proposal.defines.values(), (15, 4))

    coordinator = Coordinator(lambda proposal: passing(1 / (1 + distance(proposal)))).turn(
        worker, starts=(kernel,), attempts=40
    )
    assert sum(map(distance, coordinator.proposals[20:])) / 20 < 7  # a random setting is 10 away


def test_knobs_are_turned_by_the_factors_that_won_on_other_problems(worker):
    turns = [{"A": (64, 32), "OTHER": (1, 2)}, {"A": (8, 16), "B": (0, 1)}, {"A": (16, 32), "B": (0, 7)}]
    coordinator = Coordinator().turn(worker, starts=(SMALL,), attempts=3, lessons=[lesson(knobs=one) for one in turns])
    default, median, nearest = (proposal.defines for proposal in coordinator.proposals)
    assert (default, median, nearest) == ({"A": 2, "B": 0}, {"A": 4, "B": 1}, {"A": 1, "B": 0})


def test_a_kernel_that_never_passes_is_given_up(worker):
    coordinator = Coordinator(lambda proposal: failing())
    with pytest.raises(Exhausted):
        coordinator.turn(worker, starts=(SMALL,), attempts=10)
    assert len(coordinator.history) == 4


def test_another_workers_winner_is_tuned(worker):
    best = Attempt(1, "model", "fuse", Proposal(cpp("#define C 1  // knob: 1, 2\n", "kernel.cpp")), passing(3))
    coordinator = Coordinator()
    with pytest.raises(Exhausted):
        coordinator.turn(worker, starts=(cpp("// no knobs"),), best=best, attempts=5)
    assert [proposal.defines for proposal in coordinator.proposals] == [{}, {"C": 2}]


def test_copies_on_one_problem_try_different_settings(tmp_path):
    together = threading.Barrier(2, timeout=60)

    def turn(worker):
        return Coordinator(lambda proposal: (together.wait(), passing())[1]).turn(worker, starts=(SMALL,)).proposals[0]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(turn, make_workers(SearchSettings(count=2), tmp_path))
    assert first.defines != second.defines


def test_torch_compile_needs_no_kernel_enough_time_and_leave_to_call_libraries(worker):
    assert not worker.accepts(task(seconds_left=60))
    assert not worker.accepts(task(forbid_libraries=True))
    assert not worker.accepts(task(language="cuda", starts=(SMALL,)))
    assert worker.accepts(task(seconds_left=3600))
    assert Coordinator().turn(worker).proposals[0].solution.name == "torch.compile"
