import pytest
import torch

from tests.judge.files import CPU, MODEL, MODEL_NEW, RUN, SOLUTION, write, write_problem, write_solution
from warpsmith.errors import FileError
from warpsmith.judge.problem import load_problem
from warpsmith.judge.solution import BuildError, build, read_solution, reference_solution


def test_both_calling_styles(tmp_path, problem, solves):
    assert solves(write(tmp_path / "mon noyau é.v2.py", "\ufeff" + RUN.replace("\n", "\r\n")), problem)
    assert solves(write(tmp_path / "solution.json", SOLUTION), problem)
    assert solves(write_solution(tmp_path, {"kernel.py": RUN}, destination_passing_style=False), problem)
    assert not solves(write_solution(tmp_path, {"kernel.py": "def run(x, scale, y): return x * scale"}), problem)


def test_outputs_by_name_and_scalars(tmp_path, solves):
    outputs = {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}, "rows_seen": {"shape": None, "dtype": "int32"}}
    problem = load_problem(write_problem(tmp_path, outputs=outputs, reference="run = lambda x, scale: (x, len(x))"))
    assert solves(write(tmp_path / "a.py", "def run(x, scale): return {'rows_seen': 7, 'y': x}"), problem)


def test_reading_and_building_run_nothing(tmp_path, problem):
    path = write(tmp_path / "a.py", f"open({str(tmp_path / 'ran')!r}, 'w')\n{RUN}")
    build(read_solution(path), problem, CPU)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("statement", ["from .knobs import GAIN", "from knobs import GAIN"])
def test_each_solution_imports_its_own_files(tmp_path, problem, solves, statement):
    for gain in (1, 2):
        sources = {
            "src/main.py": f"{statement}\nrun = lambda x, s, y: y.copy_(x * s * GAIN)",
            "src/knobs.py": f"GAIN = {gain}",
        }
        assert solves(write_solution(tmp_path, sources, entry_point="src/main.py::run"), problem) == (gain == 1)


def test_defines_set_module_level_values(tmp_path, problem, solves):
    path = write(tmp_path / "a.py", "GAIN = 3\nTWICE = 2 * GAIN\nrun = lambda x, scale: x * scale * TWICE")
    assert not solves(path, problem)
    assert solves(path, problem, defines={"GAIN": 0.5})


def test_kernelbench_solutions(tmp_path, solves):
    problem = load_problem(write(tmp_path / "problem.py", MODEL), {"heads": 2})
    assert solves(write(tmp_path / "a.py", MODEL_NEW), problem)
    assert not solves(write(tmp_path / "a.py", MODEL_NEW.replace(" * self.weight", "")), problem)
    assert solves(write(tmp_path / "a.json", reference_solution(problem).to_json()), problem)
    assert solves(write(tmp_path / "a.py", MODEL.replace("norm(x)", "norm(x.view(-1, width))")), problem)
    assert solves(
        write(tmp_path / "a.py", "import torch\nrun = lambda x, w: torch.rms_norm(x, [64], w, 1e-6)"), problem
    )
    with pytest.raises(BuildError, match=r"run\(x\) should take these arguments: x, norm.weight"):
        solves(write(tmp_path / "a.py", "def run(x): return x"), problem)


def test_a_syntax_error_fails_the_build(tmp_path, problem):
    with pytest.raises(BuildError, match=r'(?s)"a.py", line 2.*SyntaxError'):
        build(read_solution(write(tmp_path / "a.py", "def run(x):\n    return x +")), problem, CPU)


def test_a_language_that_is_not_here(tmp_path, problem, monkeypatch):
    solution = read_solution(write(tmp_path / "a.py", f"import cutlass.cute as cute\n{RUN}"))
    with pytest.raises(BuildError, match="is in cute_dsl, which needs a GPU"):
        build(solution, problem, CPU)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(BuildError, match="the module cutlass is not installed"):
        build(solution, problem, torch.device("cuda"))


@pytest.mark.parametrize(
    ("sources", "spec", "message"),
    [
        ({"../kernel.py": RUN}, {}, r"sources\[0\].path is '../kernel.py'; .* stays inside"),
        ({"/tmp/kernel.py": RUN}, {}, "stays inside"),
        ({"a\\..\\..\\kernel.py": RUN}, {}, "stays inside"),
        ({"kernel.py": RUN, "./kernel.py": RUN}, {}, r"sources\[1\].path .* another source"),
        ({"kernel.py": RUN, "kernel.py/a": ""}, {}, "another source or its folder"),
        ({"other.py": RUN}, {}, "spec.entry_point names 'kernel.py', which is not among"),
        (None, {"entry_point": "kernel.py"}, "FILE::FUNCTION"),
        (None, {"languages": ["rust"]}, r"spec.languages\[0\] is 'rust'; it should be one of pytorch"),
        (None, {"languages": ["triton", "cuda_cpp"]}, "should not mix"),
        (None, {"languages": ["cuda_cpp"]}, "should end in .cu"),
    ],
)
def test_a_broken_solution_names_line_and_field(tmp_path, sources, spec, message):
    with pytest.raises(FileError, match=rf"solution.json, line \d+: .*{message}"):
        read_solution(write_solution(tmp_path, sources, **spec))


def test_a_source_beside_the_json_stays_inside_its_folder(tmp_path):
    folder = write(tmp_path / "solution/solution.json", SOLUTION.replace('"content"', '"note"')).parent
    assert read_solution(write(folder / "kernel.py", RUN).parent).files == {"kernel.py": RUN}
    (folder / "kernel.py").unlink()
    (folder / "kernel.py").symlink_to(write(tmp_path / "private.py", RUN))
    with pytest.raises(FileError, match=r"sources\[0\].content is missing"):
        read_solution(folder)
