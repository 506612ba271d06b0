import pytest

from tests.judge.cases import python, write_problem
from warpsmith.judge import Judge, plan


@pytest.fixture(scope="session")
def judge():
    """On the GPU, where there is one."""
    with Judge() as judge:
        yield judge


@pytest.fixture(scope="session")
def gate(tmp_path_factory):
    return write_problem(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def verdict_on(judge, gate, monkeypatch):
    # Batches of one length, however busy the machine is.
    monkeypatch.setattr(plan, "_PREPARING_SECONDS", 1e3)
    monkeypatch.setattr(plan, "_MOST_CALLS", 4)

    def verdict_on(source, problem=gate, baseline=None):
        [verdict] = judge.judge(problem, python(source), baseline and python(baseline))
        return verdict

    return verdict_on


@pytest.fixture
def sandbox(judge):
    if judge.why_unsandboxed:
        pytest.skip(judge.why_unsandboxed)


@pytest.fixture(params=[True, False], ids=["bubblewrap", "no sandbox"])
def either_sandbox(request, judge, monkeypatch):
    if request.param:
        request.getfixturevalue("sandbox")
    else:
        monkeypatch.setattr(judge._warm, "why_unsandboxed", "this test turns it off")
    return request.param
