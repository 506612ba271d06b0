import pytest

from tests.optimizer.rig import KERNEL, PROBLEM, write_plan
from warpsmith.errors import FileError
from warpsmith.optimizer.plan import read_plan

PLAN = """---
version: 1          # optional
problems: [problems/*]
device: cpu
budget:
  minutes: 30
  attempts: 500
workers:
  - {kind: search, count: 2}
  - {kind: model, url: "http://127.0.0.1:8080/v1", model: 3.10, key_env: MY_KEY, language: cuda}
  - {kind: command, run: "my-agent {task}", language: cute}
---
# Règles

---
  Keep  this as it is.
"""


@pytest.fixture
def read(tmp_path):
    path = write_plan(tmp_path, ["a", "b"])

    def read(content=PLAN):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_plan(path)

    return read


def test_a_plan_is_its_settings_and_its_body(read):
    plan = read()
    assert list(plan.targets) == ["a", "b"]
    assert list(plan.workers) == ["search", "model-cuda", "command-cute"]
    assert (plan.settings.budget.minutes, plan.settings.budget.attempts) == (30, 500)
    assert plan.workers["model-cuda"].model == "3.10"
    assert plan.body == "# Règles\n\n---\n  Keep  this as it is.\n"


@pytest.mark.parametrize(
    "saved",
    [
        PLAN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAN.encode("utf-16"),
        "\n\n" + PLAN.replace("---\n", "--- \n", 2),
        PLAN.replace("# optional", "# it is\xa0\toptional"),
        PLAN.replace("[problems/*]", "problems\\*"),
        PLAN.replace("500", "'500'").replace("version: 1", "cluster:"),
    ],
)
def test_a_plan_reads_the_same_however_it_was_saved(read, saved):
    found, clean = read(saved), read()
    assert (found.workers, found.settings.budget, found.body) == (clean.workers, clean.settings.budget, clean.body)
    assert found.targets.keys() == clean.targets.keys()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("---\n", "", "line 1: a plan should open with ---"),
        ("version: 1", "version: 2\nnovelty: 1", "line 2: version is 2; this Warpsmith reads version 1"),
        ("problems:", "problem:", "line 3: problem is not a setting here; did you mean problems?"),
        ("problems: [problems/*]\n", "", "line 1: problems is missing"),
        ("problems/*", "nowhere/*", "line 3: problems[0] is 'nowhere/*', which matches no problem"),
        ("problems/*", "*.py", "line 3: not valid YAML"),
        ("  minutes", "\tminutes", "line 6: not valid YAML: it holds a tab"),
        ("device: ", "device:\t", "line 4: not valid YAML: it holds a tab"),
        ("device: ", "device:\xa0", "line 4: it holds a no-break space"),
        ("my-agent ", "my-agent\xa0", "line 11: it holds a no-break space"),
        ("cpu", "gpu", "line 4: device is 'gpu'; it should be cpu, cuda or cuda:N"),
        ("cpu", "cuda:99", "line 4: device is 'cuda:99', but"),
        ("cpu", "cpu\ndevice: cpu", "line 5: device is given twice"),
        ("cpu", "cpu\ndocs: notes", "line 5: docs[0] is 'notes'"),
        ("cpu", "&loop [*loop]", "nested too deeply"),
        ("30", "1:30", "line 6: budget.minutes is '1:30'; it should be a valid number"),
        ("500", "0", "line 7: budget.attempts is '0'; it should be greater than or equal to 1"),
        ("30\n  attempts: 500", "", "line 5: budget should have minutes, attempts or both"),
        ("kind: search", "kind: serch", "line 9: workers[0].kind is 'serch'; it should be search, model or command"),
        ("kind: search, ", "", "line 9: workers[0].kind is missing"),
        ("count", "cuont", "line 9: workers[0].cuont is not a setting here; did you mean count?"),
        ("model: 3.10, ", "", "line 10: workers[1].model is missing"),
        ("MY_KEY", "sk-secret", "line 10: workers[1].key_env is not valid; it should be the name of an"),
        ('"my-agent {task}"', "\u201cmy-agent\u201d", "line 11: workers[2].run is in curly quotes"),
        ("language: cute", "language: rust", "line 11: workers[2].language is 'rust'; it should be 'cuda'"),
    ],
)
def test_a_fault_is_named_by_file_line_and_field(read, tmp_path, old, new, complaint):
    with pytest.raises(FileError) as error:
        read(PLAN.replace(old, new, 1))
    assert str(error.value).startswith(f"{tmp_path / 'PLAN.md'}, line")
    assert complaint in str(error.value)
    assert "sk-secret" not in str(error.value)


def test_a_plan_that_is_not_unicode_is_refused(read):
    with pytest.raises(FileError, match=r"PLAN.md is not Unicode text"):
        read(PLAN.encode("cp1252"))


def test_kernels_and_notes_beside_a_problem_are_no_problems(read, tmp_path):
    files = {"a.start.cpp": KERNEL, "a.start.cu": KERNEL, "a.baseline.py": PROBLEM, "README.md": "", "__init__.py": ""}
    for name, text in files.items():
        (tmp_path / "problems" / name).write_text(text)
    a, b = read().targets.values()
    assert [start.entry_file for start in a.starts] == ["a_baseline.py", "a_start.cpp"]
    assert (a.baseline, b.baseline, b.starts) == (a.starts[0], None, ())


def test_two_problems_may_not_share_a_name(read, tmp_path):
    (tmp_path / "a.py").write_text(PROBLEM)
    with pytest.raises(FileError, match=r"problems\[1\] gives .* the name of"):
        read(PLAN.replace("problems/*", "problems/*, a.py"))
