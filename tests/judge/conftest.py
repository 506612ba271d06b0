import pytest

from tests.judge.cases import python, write_problem
from warpsmith.judge import Judge, plan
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
def verdict_on(judge, gate, monkeypatch):
    # Batches of one length, however busy the machine is.
    monkeypatch.setattr(plan, "_DRAW_SECONDS", 1e3)
    monkeypatch.setattr(plan, "_MAX_CALLS", 4)

    def verdict_on(source, problem=gate, baseline=None):
        [verdict] = judge.judge(problem, python(source), baseline and python(baseline))
        return verdict

    return verdict_on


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
