import pytest

from tests.judge.cases import python, write_problem
from warpsmith.judge import Judge, timing
from warpsmith.judge.isolation.fork_server import Confinement


@pytest.fixture(scope="session")
def judge():
    """On the GPU, where there is one."""
    with Judge(sandbox="preferred") as judge:
        yield judge


@pytest.fixture(scope="session")
def gate(tmp_path_factory):
    return write_problem(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def verdict_on(judge, gate):
    """Every check, and no timing."""
    return lambda source, problem=gate: judge.check(problem, python(source))[0]


@pytest.fixture
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)


@pytest.fixture
def timed(judge, gate, few_rounds):
    def timed(source, problem=gate, baseline=None):
        [verdict] = judge.judge(problem, python(source), baseline and python(baseline))
        return verdict

    return timed


def confine_with(mechanism, judge, monkeypatch):
    if mechanism and (obstacle := judge._fork_server._probe(mechanism)):
        pytest.skip(obstacle)
    monkeypatch.setattr(
        judge._fork_server, "confinement", Confinement(mechanism, None if mechanism else "it is turned off")
    )
    return mechanism


@pytest.fixture(params=["bubblewrap", "Landlock"])
def sandbox(request, judge, monkeypatch):
    return confine_with(request.param, judge, monkeypatch)


@pytest.fixture(params=["bubblewrap", "Landlock", None])
def either_sandbox(request, judge, monkeypatch):
    return confine_with(request.param, judge, monkeypatch)
