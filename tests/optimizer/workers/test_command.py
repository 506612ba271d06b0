import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.optimizer.workers.bench import KEY, PROBLEMS, Coordinator, failing, lesson, passing
from warpsmith.cli import main
from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge import Status, read_solution
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.settings import CommandSettings
from warpsmith.optimizer.task import Attempt, BackOff, Outcome, Proposal
from warpsmith.optimizer.workers import make_workers
from warpsmith.optimizer.workers.mailbox import Mailbox

WRITE = "echo '// Mine.' > solution.cpp"


@pytest.fixture
def work(tmp_path):
    return tmp_path / "it's a $folder"


@pytest.fixture
def worker_factory(work, tmp_path):
    return lambda run, **settings: make_workers(CommandSettings(run=run, **settings), work, tmp_path)[0]


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid_file):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    return True


def test_the_folder_holds_the_task_and_what_is_left_there_is_proposed(worker_factory, work):
    tuned = Proposal(solution_from_source("start.cpp", "#define A 1  // knob: 1, 2"), {"A": 2})
    flagged = Proposal(solution_from_source("other.cpp", "// Other.").with_defines({"B": 3}))
    best, partner = (Attempt(1, "search", "first", one, passing(log="Used 40 registers")) for one in (tuned, flagged))
    worker = worker_factory(f"echo said; echo warned >&2; {WRITE}")
    coordinator = Coordinator().turn(
        worker, best=best, partner=partner, body="Rule  one.", direction="Fuse it.", docs=(PROBLEMS,)
    )
    assert (coordinator.sources, coordinator.proposals[0].note) == (["// Mine.\n"], "Mine.")
    folder = work / "rms_norm-1"
    for words in ("Rule  one.", "Fuse it.", "Used 40 registers", str(PROBLEMS), "warpsmith judge problem solution.cpp"):
        assert words in (folder / "TASK.md").read_text()
    assert json.loads((folder / "problem/definition.json").read_text())["name"] == "rms_norm"
    assert (folder / "best.cpp").read_text().startswith("#define A 2")
    assert read_solution(folder / "partner") == flagged.solution
    assert (work / "rms_norm-1.log").read_text() == "said\nwarned\n"


@pytest.mark.parametrize("argument", ["{task}/TASK.md", '"{task}/TASK.md"', "'{task}/TASK.md'"])
def test_the_task_is_one_word_and_a_script_is_found_beside_the_plan(worker_factory, tmp_path, argument):
    (tmp_path / "agent.sh").write_text('head -n 1 "$1" > solution.cpp')
    assert Coordinator().turn(worker_factory(f"sh agent.sh {argument}")).sources == ["# rms_norm\n"]


def test_files_beside_the_plan_are_not_mistaken_for_the_tasks_own(worker_factory, tmp_path):
    for name in ("solution.cpp", "notes.txt"):
        (tmp_path / name).write_text("The user's.")
    assert (
        Coordinator()
        .turn(worker_factory("echo new > notes.txt; cp TASK.md solution.cpp"))
        .sources[0]
        .startswith("# rms_norm")
    )
    assert {(tmp_path / name).read_text() for name in ("solution.cpp", "notes.txt")} == {"The user's."}


def test_an_agent_has_its_credentials_and_they_are_not_written_down(worker_factory, work, monkeypatch):
    monkeypatch.setenv("AGENT_API_KEY", KEY)
    coordinator = Coordinator().turn(worker_factory('echo "key $AGENT_API_KEY" | tee solution.cpp'))
    assert coordinator.sources == ["key REDACTED\n"]
    assert (work / "rms_norm-1.log").read_text() == "key REDACTED\n"


def test_the_time_limit_ends_every_process_and_keeps_the_solution(worker_factory, work):
    coordinator = Coordinator().turn(worker_factory(f"{WRITE}; setsid sleep 600 & echo $! > pid; wait", minutes=0.04))
    assert coordinator.sources == ["// Mine.\n"]
    soon(lambda: has_ended(work / "rms_norm-1/pid"))


@pytest.mark.slow
def test_an_agent_dies_with_a_killed_job(tmp_path):
    job = "import sys, pathlib; from warpsmith.optimizer import settings, workers\n"
    job += "agent = settings.CommandSettings(run='echo $$ > ../new; mv ../new ../pid; sleep 600')\n"
    job += "workers.make_workers(agent, pathlib.Path(sys.argv[1]))[0].check()"
    with subprocess.Popen([sys.executable, "-c", job, tmp_path]) as process:
        try:
            soon((tmp_path / "pid").exists)
        finally:
            process.kill()
    soon(lambda: has_ended(tmp_path / "pid"))


@pytest.mark.parametrize(
    ("run", "rests"),
    [
        ("echo 'Usage limit reached. Try again in 1 hour 5 minutes.'", [3900, 3900]),
        (f"{WRITE}; echo 'Error 429: Too Many Requests' >&2; exit 1", [60, 120]),
        ("exit 75", [60, 120]),
    ],
)
def test_a_usage_limit_backs_off_and_spends_no_attempt(worker_factory, run, rests):
    coordinator, worker = Coordinator(), worker_factory(run)
    for seconds in rests:
        with pytest.raises(BackOff) as rest:
            coordinator.turn(worker)
        assert rest.value.seconds == seconds
    assert not coordinator.history


def test_talk_of_limits_in_a_good_run_is_no_limit(worker_factory):
    assert Coordinator().turn(worker_factory(f"{WRITE}; echo 'the issue rate limits this kernel'")).sources == [
        "// Mine.\n"
    ]


def test_check_runs_the_agent_and_says_what_went_wrong(worker_factory):
    assert "solution.cu" in worker_factory("cp best.cu solution.cu", language="cuda").check()
    with pytest.raises(WarpsmithError, match=r"status 127 and left no solution.*no-such-agent"):
        worker_factory("no-such-agent {task}").check()


def test_a_link_out_of_the_folder_is_not_followed(worker_factory, tmp_path):
    (tmp_path / "private.cpp").write_text("// Private.")
    with pytest.raises(FileError, match="link out of"):
        Coordinator().turn(worker_factory("ln -s ../../private.cpp solution.cpp"))


@contextmanager
def inside_task(coordinator, worker_factory, work, **fields):
    """The test plays the agent, while a command that only waits holds the task open."""
    worker, folder = worker_factory("until [ -e done ]; do sleep 0.05; done"), work / "rms_norm-1"
    thread = threading.Thread(target=coordinator.turn, args=(worker,), kwargs=fields)
    thread.start()
    soon(lambda: Mailbox.find(folder))

    def judge(source, *options, problem=folder / "problem"):
        (folder / "solution.cpp").write_text(source)
        return main(["judge", str(problem), str(folder / "solution.cpp"), *options])

    try:
        yield judge
    finally:
        (folder / "done").touch()
        thread.join()
    assert Mailbox.find(folder) is None


def test_the_judges_command_queues_to_the_job(worker_factory, work, capsys):
    outcomes = iter([failing("error: \x1b[2Jno good"), passing(2, traces=({"solution": "mine"},)), passing(3)])
    coordinator = Coordinator(lambda proposal: next(outcomes))
    with inside_task(coordinator, worker_factory, work, attempts=3) as judge:
        assert judge("// One.") == 1
        assert "error: ?[2Jno good" in capsys.readouterr().out
        assert judge("// Two.") == 0
        assert "2.00× the baseline" in capsys.readouterr().out
        assert judge("// Two.", "--json") == 0
        assert json.loads(capsys.readouterr().out) == {"solution": "mine"}
        assert judge("// Three.", "--size", "tokens=1") == 2
        assert judge("// Three.", problem=PROBLEMS / "rope") == 2
        assert judge("// Three.") == 1
        assert "may judge no more" in capsys.readouterr().err
    assert coordinator.sources == ["// One.", "// Two.", "// Three."]


def test_building_checking_and_profiling_cost_no_attempt(worker_factory, work, capsys):
    coordinator, modes = Coordinator(), []

    def inspect(proposal, mode):
        modes.append(mode)
        return failing() if mode == "check" else Outcome(status=Status.PASSED, log=f"The {mode}'s log.")

    with inside_task(coordinator, worker_factory, work, attempts=1, inspect=inspect) as judge:
        assert [judge("// One.", option) for option in ("--build-only", "--check-only", "--profile")] == [0, 1, 0]
        assert (modes, coordinator.history) == (["build", "check", "profile"], [])
    assert "The profile's log." in capsys.readouterr().out


def test_a_lesson_cannot_write_outside_the_task(worker_factory, work):
    Coordinator().turn(worker_factory(WRITE), lessons=(lesson(problem="../../up", file="../x./../y", diff="+ More."),))
    assert sorted(path.name for path in work.iterdir()) == ["rms_norm-1", "rms_norm-1.log"]
    assert "+ More." in [path.read_text() for path in (work / "rms_norm-1/similar").iterdir()]


def test_a_judged_kernel_is_not_judged_again_and_a_damaged_request_is_answered(worker_factory, work):
    coordinator, queue = Coordinator(), work / "rms_norm-1/.judge"
    with inside_task(coordinator, worker_factory, work, attempts=3) as judge:
        (queue / "bad.json").write_text("{")
        assert judge("// One.") == 0
        soon((queue / "bad.answer").exists)
    assert not json.loads((queue / "bad.answer").read_text())["judged"]
    assert coordinator.sources == ["// One."]
