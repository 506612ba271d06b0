"""Only confirmed gains count: duels, second judgings, repeats and dispatchers."""

import json
import math
from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.optimizer.rig import KERNEL, as_claimed, claims_in, passed, proposal, scripted_job, write_plan
from warpsmith.errors import WarpsmithError
from warpsmith.judge import Finding, Status, read_solution
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.identity import code_key, kernel_key
from warpsmith.optimizer.knobs import overridable, with_defaults
from warpsmith.optimizer.task import Outcome, Proposal

WRONG = Outcome(status=Status.INCORRECT_NUMERICAL, reason="it is wrong")


def run(folder, proposals, judge, **settings):
    """Returns the summary of the one problem, and what the worker heard."""
    waiting, heard = list(proposals), []
    write_plan(folder, budget={"attempts": len(waiting)}, **settings)
    summary = scripted_job(folder, lambda task, submit: heard.append(submit(waiting.pop(0))), judge).run()
    return summary["problems"][0], heard


def test_a_lucky_timing_earns_a_duel_and_nothing_more(tmp_path):
    requests = []

    def judge(request):
        requests.append(claims := claims_in(request))
        return passed(1) if claims == (9, 2) else as_claimed(request)

    problem, heard = run(tmp_path, map(proposal, (2, 1.5, 9, 3)), judge)
    assert requests == [(2, None), (1.5, None), (9, None), (9, 2), (3, None), (3, 2), (3, None)]
    assert [outcome.leads for outcome in heard] == [True, False, False, True]
    assert "attempt 1, it was 1.00× as fast (0.99 to 1.01), which is no sure gain" in heard[2].standing
    assert (problem["best"]["attempt"], problem["progress"]) == (4, [(1, 2), (4, 3)])
    assert "-DCLAIM=3" in read_solution(tmp_path / "out/best/a").options.cflags


def test_a_lucky_first_leader_gives_way_once_it_is_judged_again(tmp_path):
    def judge(request):
        ours, leaders = ({9: 1.1}.get(claim, claim) for claim in claims_in(request))
        return passed(ours / (leaders or 1)) if leaders or request.mode == "confirm" else as_claimed(request)

    problem, _ = run(tmp_path, map(proposal, (9, 2, 3)), judge)
    assert (problem["best"]["attempt"], problem["best"]["speedup"]) == (3, 3)


@pytest.mark.parametrize("fails", ["in its duel", "when judged again", "as the leader"])
def test_a_lucky_pass_never_wins(tmp_path, fails):
    seen = []

    def judge(request):
        ours, leaders = claims_in(request)
        seen.append(ours)
        if leaders == 5 and fails == "as the leader":
            raise WarpsmithError("the baseline fails")
        late = request.mode == "confirm" or (fails == "in its duel" and seen.count(5) > 1)
        return WRONG if ours == 5 and late else as_claimed(request)

    problem, heard = run(tmp_path, map(proposal, (2, 5, 6 if fails == "as the leader" else 3)), judge)
    assert (problem["best"]["attempt"], heard[1].passed) == (3, fails != "in its duel")
    assert 5 not in [speedup for _, speedup in problem["progress"]]


@pytest.mark.parametrize(("noisy", "winner"), [(2, 2), (3, 1)])
def test_an_inconclusive_duel_is_held_again_but_not_for_ever(tmp_path, noisy, winner):
    duels = []

    def judge(request):
        duels.extend(filter(None, claims_in(request)[1:]))
        unsure = claims_in(request)[1] and len(duels) <= noisy
        return passed(2, finding=Finding.INCONCLUSIVE) if unsure else as_claimed(request)

    problem, _ = run(tmp_path, map(proposal, (2, 4)), judge)
    assert (problem["best"]["attempt"], len(duels)) == (winner, 3)


def test_the_same_program_is_not_judged_twice_and_teaches_nothing(tmp_path):
    timings, judged = iter([0.5, 32, 32]), []

    def judge(request):
        judged.append(source := request.proposal.solution.sources[0].content)
        if "binary" in request.known:
            return Outcome(status=Status.PASSED, binary="binary")
        return passed(next(timings), binary="binary") if source == KERNEL else WRONG

    sources = [KERNEL, f"// Faster now.\n{KERNEL.replace('  ', '    ')}", f"{KERNEL}using unused = int;"]
    problem, heard = run(tmp_path, (proposal(source=source) for source in sources), judge)
    assert judged == [KERNEL, sources[2], KERNEL]
    assert [(outcome.speedup, "same program as attempt 1" in outcome.standing) for outcome in heard[1:]] == [
        (0.5, True)
    ] * 2
    assert (problem["best"]["attempt"], problem["best"]["warnings"]) == (1, ["it is slower than the baseline"])
    assert json.loads((tmp_path / "out/lessons.json").read_text())["lessons"] == []


def test_a_failure_of_the_moment_is_not_held_against_the_code(tmp_path):
    outcomes = iter([Outcome(status=Status.TIMEOUT), passed(2), passed(2)])
    assert run(tmp_path, [proposal(), proposal()], lambda request: next(outcomes))[0]["best"]["attempt"] == 2


@pytest.mark.parametrize(
    ("name", "one", "other", "same"),
    [
        ("k.cpp", "int a;  // one\n\nint b; /* two\n*/", "// new\nint a;\n  int   b;", True),
        ("k.cpp", 'auto a = "x // one";', 'auto a = "x // two";', False),
        ("k.cpp", 'auto a = "x y";', 'auto a = "x  y";', False),
        ("k.cpp", "#define A 1\n+ 2", "#define A 1 + 2", False),
        ("k.cpp", "int a = b - -c;", "int a = b --c;", False),
        ("k.py", "def run(x):  # one\n  return (x)", "def run(x):\n\n    return x", True),
        ("k.py", "def run(x): return '#a'", "def run(x): return '#b'", False),
    ],
)
def test_only_comments_and_spacing_are_ignored(name, one, other, same):
    keys = {code_key(solution_from_source(f"{n}{name}", source), {}) for n, source in enumerate((one, other))}
    assert (len(keys) == 1) == same


def test_a_knobs_value_changes_the_code_and_not_the_kernel():
    kernel = solution_from_source("k.cpp", "#define A 1  // knob: 1, 2\n")
    edited = with_defaults(kernel, {"A": 2})
    assert kernel_key(kernel) == kernel_key(edited) == kernel_key(overridable(kernel))
    assert code_key(kernel, {}) != code_key(edited, {}) == code_key(overridable(kernel), {"A": 2})


MARKING = {
    "cpp": """#include <vector>
#include "warpsmith.h"
#define MARK {mark}  // knob: 1, 2
inline float mark() {{ return std::vector<float>{{MARK}}[0]; }}
void run(ws::Tensor x, float scale, ws::Tensor y) {{ *y.data<float>() = mark() * scale; }}
""",
    "py": "MARK = {mark}  # knob: 1, 2\n\ndef run(x, scale):\n    return x.new_full(x.shape, MARK * scale)\n",
}


@pytest.mark.parametrize("language", MARKING)
def test_kernels_that_win_different_sizes_are_joined(tmp_path, language):
    """Each kernel writes its own mark, so the output tells which one ran."""
    vector = {"shape": ["n"], "dtype": "float32"}
    definition = {
        "name": "scale",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": vector, "scale": {"shape": None, "dtype": "float32"}},
        "outputs": {"y": vector},
        "reference": "def run(x, scale):\n    return x * scale",
    }
    (folder := tmp_path / "problems/scale").mkdir(parents=True)
    (folder / "definition.json").write_text(json.dumps(definition))
    lines = (json.dumps({"uuid": size, "axes": {"n": size}, "inputs": {}}) for size in (400, 1, 100))
    (folder / "workload.jsonl").write_text("\n".join(lines))
    speedups = {"one": [3, 1, 3], "two": [1, 2, 1], "dispatch": [3, 2, 3]}

    def judge(request):
        ours = speedups[request.proposal.solution.name]
        mean = math.prod(ours) ** (1 / 3)
        return passed(mean / 9 ** (1 / 3)) if request.baseline else passed(mean, workloads=ours)

    one, two = (solution_from_source(f"{name}.{language}", MARKING[language].format(mark=1)) for name in ("one", "two"))
    problem, _ = run(tmp_path, [Proposal(one), Proposal(overridable(two), {"MARK": 2})], judge, problems=())
    assert (problem["best"]["worker"], problem["best"]["lineage"]) == ("dispatch", [1, 3])
    assert [result["speedup"] for result in problem["best"]["workloads"]] == [3, 2, 3]
    kernel = ws.load_solution(tmp_path / "out/best/scale")
    assert [float(kernel(torch.zeros(size), 0.5)[0]) for size in (1, 10, 11, 100, 400)] == [1, 1, 0.5, 0.5, 0.5]
    assert scripted_job(tmp_path, judge=judge).run()["attempts"] == 3, "it is tried only once"


def test_the_report_shows_intervals_workloads_warnings_and_the_lineage(tmp_path):
    def judge(request):
        return replace(outcome := as_claimed(request), workloads=passed(2, workloads=[0.5, outcome.speedup]).workloads)

    proposals = [proposal(2, f"{KERNEL}int first;"), proposal(3, f"{KERNEL}int second;", "Wider loads.")]
    problem, _ = run(tmp_path, proposals, judge, workers=[{"kind": "command", "run": "agent"}], shares={"a": 0.75})
    assert problem["best"]["interval"] == pytest.approx([3 / 1.01, 3 * 1.01])
    page = (tmp_path / "out/report.html").read_text()
    table, winners = page.split("<h2>Winners</h2>")
    for text in ("2.97 to 3.03", "at size=0 it is slower than the baseline", "2.00×</b>expected of the whole model"):
        assert text in table
    for text in ("size=1", "-int first;", "+int second;", "Wider loads.", "In a duel with attempt 1: 1.50×"):
        assert text in winners
