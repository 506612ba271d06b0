import pytest
import torch

from tests.judge.files import MODEL, draw, expect, write
from warpsmith.errors import ArgumentError, CapacityError, FileError
from warpsmith.judge.problem import load_problem


def load(folder, source=MODEL, **sizes):
    return load_problem(write(folder / "1_Norme é.py", source), sizes)


def with_layer(layer):
    return MODEL.replace("torch.nn.RMSNorm(width, eps=1e-6)", layer)


def test_weights_are_inputs_and_never_all_ones(tmp_path):
    problem = load(tmp_path)
    x, weight = draw(problem)
    assert problem.input_names == ("x", "norm.weight")
    assert weight.std() > 0.2
    assert not torch.equal(weight, draw(problem, 1)[1])
    assert torch.equal(*expect(problem, [x, weight]), torch.rms_norm(x, [128], weight, 1e-6))


def test_sizes_move_what_is_derived_from_them(tmp_path):
    problem = load(
        tmp_path, MODEL.replace("batch_size, heads = 64, 4", "é = 'é'; batch_size = heads = 4  # both"), heads=2
    )
    assert problem.workloads[0].axes == {"batch_size": 4, "heads": 2, "width": 64}
    assert [tuple(value.shape) for value in draw(problem)] == [(4, 64), (64,)]
    with pytest.raises(ArgumentError, match=r"'depth' cannot be set; .* has batch_size, heads, width"):
        load(tmp_path, depth=2)


def test_tolerance_follows_the_arguments(tmp_path):
    assert load(tmp_path).workloads[0].tolerance.max_atol == 1e-4
    assert load(tmp_path, MODEL.replace("width)]", "width).half()]")).workloads[0].tolerance.max_rtol == 1e-2


@pytest.mark.parametrize(
    "layer", ["torch.nn.BatchNorm1d(width)", "torch.nn.BatchNorm1d(width).eval()", "torch.nn.GRU(width, 8)"]
)
def test_a_model_is_a_pure_function_of_all_its_inputs(tmp_path, layer):
    problem = load(tmp_path, with_layer(layer), batch_size=4)
    reference = problem.reference(problem.workloads[0], torch.device("cpu"))
    inputs, others = draw(problem, 1), draw(problem, 2)
    first = reference(*inputs)[0]
    for index, other in enumerate(others):
        if other.is_floating_point():
            assert not torch.equal(first, reference(*inputs[:index], other, *inputs[index + 1 :])[0])
    assert torch.equal(first, reference(*inputs)[0])
    assert all(map(torch.equal, inputs, draw(problem, 1)))


@pytest.mark.parametrize("sizes", [{"batch_size": 10**10}, {"heads": 10**5, "batch_size": 1}])
def test_huge_sizes_load_and_are_refused_before_allocating(tmp_path, sizes):
    problem = load(tmp_path, with_layer("torch.nn.Linear(width, width)"), **sizes)
    with pytest.raises(CapacityError, match="a tensor may take"):
        draw(problem)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("32 * heads", "32 *", "line 4: not valid Python"),
        ("32 * heads", "32 * head", "line 4: NameError"),
        ("RMSNorm", "Norm", "line 10: AttributeError"),
        ("get_inputs", "inputs", "should define get_inputs"),
    ],
)
def test_a_broken_file_names_its_line(tmp_path, old, new, message):
    with pytest.raises(FileError, match=message):
        load(tmp_path, MODEL.replace(old, new), batch_size=2)


def test_a_lazy_module_is_an_error_in_the_file(tmp_path):
    with pytest.raises(FileError, match="uninitialized parameter"):
        load(tmp_path, with_layer("torch.nn.LazyLinear(8)"))


def test_a_weight_that_finds_no_place_is_named(tmp_path):
    problem = load(tmp_path)
    with pytest.warns(UserWarning, match=r"no weight of the shape of norm.weight \[128\]"):
        problem.function_of(lambda width: torch.nn.RMSNorm(width + 1), torch.device("cpu"))
