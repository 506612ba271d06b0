import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from tests.judge.files import DEFINITION, WORKLOAD, draw, expect, write, write_problem
from warpsmith.errors import ArgumentError, CapacityError, FileError
from warpsmith.judge.problem import load_problem
from warpsmith.judge.problem.schema import DTYPES


def one_input(folder, name, dtype="float32", source=None, **definition):
    inputs = {name: {"shape": ["width", "width"], "dtype": dtype}}
    definition = {"inputs": inputs, "reference": "run = lambda x: x"} | definition
    return load_problem(write_problem(folder, {"inputs": {name: source or {"type": "random"}}}, **definition))


def test_draws_follow_the_seed_and_leave_the_generator_alone(tmp_path):
    problem = pickle.loads(pickle.dumps(load_problem(write_problem(tmp_path))))
    state = torch.get_rng_state()
    x, scale = draw(problem, 1)
    assert (x.shape, x.dtype, scale) == ((7, 128), torch.bfloat16, 0.5)
    assert torch.equal(x, draw(problem, 1)[0])
    assert not torch.equal(x, draw(problem, 2)[0])
    assert torch.equal(expect(problem, [x, scale])[0], x / 2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    folder = tmp_path / "mes problèmes"
    folder.mkdir()
    definition = DEFINITION.replace('"scale_rows",', '"é", "unknown": [1],')
    workloads = f"\n{WORKLOAD}\n  \n{WORKLOAD.replace('small', 'again')}"
    for name, text in (("definition.json", definition), ("workload.jsonl", workloads)):
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    problem = load_problem(folder)
    assert (problem.name, [workload.uuid for workload in problem.workloads]) == ("é", ["small", "again"])


def test_a_file_that_is_not_unicode_is_refused(tmp_path):
    (write_problem(tmp_path) / "definition.json").write_text(DEFINITION.replace("scale_rows", "é"), encoding="cp1252")
    with pytest.raises(FileError, match=r"definition.json is not Unicode text .* should be saved as UTF-8"):
        load_problem(tmp_path)


@pytest.mark.parametrize("spelling", ["required_matched_ratio", "required_match_ratio"])
def test_every_tolerance_field(tmp_path, spelling):
    fields = {"max_atol": 0.5, "max_rtol": 0, "max_error_cap": 2, "allow_negative_inf": True}
    [workload] = load_problem(write_problem(tmp_path, {"tolerance": fields | {spelling: 0.9}})).workloads
    assert workload.tolerance.model_dump() == workload.record["tolerance"] == fields | {"required_matched_ratio": 0.9}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"value": 64', '"value": -1', r"line 3: axes.half.value is -1"),
        ('"value": 64', '"value": true', r"line 3: axes.half.value is True"),
        ('"value": 64', '"value": 6, "value": 4', r"line 3: axes.half.value is given twice"),
        ('"var"', '"free"', r"line 3: axes.rows.type is 'free'; it should be one of"),
        ("2 * half", "2 * width", r"line 4: axes.width.expression depends on itself"),
        ("2 * half", "half / 3", r"line 4: axes.width.expression comes to 64/3"),
        ('"float32"', '"float"', r"line 5: inputs.scale.dtype is 'float'; it should be one of float64"),
        ('"y": {"shape": ["rows"', '"y": {"shape": ["row"', r"line 6: outputs.y.shape\[0\] uses 'row'"),
        ('"outputs"', '"results"', r"line 1: outputs is missing"),
        ("run(x, scale)", "run(scale, x)", r"line 5: inputs should be in the order of run\(scale, x\)"),
        ("return x", "return return", r"line 7: reference is not valid Python: .* line 2"),
        ('"scale_rows",', '"scale_rows"', r"line 3, column 3: not valid JSON"),
        ('"value": 64', '"value": 64,', r"line 3, column \d+: not valid JSON: .*comma"),
        ('"scale_rows",', '"scale_rows", // note', r"line 2, column 25: not valid JSON: it has a comment"),
    ],
)
def test_a_broken_definition_names_line_and_field(tmp_path, old, new, message):
    write(write_problem(tmp_path) / "definition.json", DEFINITION.replace(old, new))
    with pytest.raises(FileError, match=f"definition.json, {message}"):
        load_problem(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"axes": {}}, "axes.rows is missing"),
        ({"axes": {"rows": 9}}, "axes .* breaks the constraint 'rows < 8'"),
        ({"uuid": "small"}, "uuid is 'small', which an earlier workload has"),
        ({"inputs": {"z": {"type": "random"}}}, "inputs.z is not one of the definition's"),
        ({"inputs": {"x": {"type": "custom"}}}, "inputs.x is custom, but"),
        ({"inputs": {"scale": {"type": "scalar", "value": "1"}}}, "inputs.scale.value is '1'"),
        ({"tolerance": {"max_atol": float("nan")}}, "tolerance.max_atol is nan"),
        ({"tolerance": {"required_match_ratio": 99}}, "tolerance.required_match_ratio is 99"),
        ({"tolerance": {"required_match_ratio": 1, "required_matched_ratio": 0}}, "tolerance .* one setting"),
    ],
)
def test_a_broken_workload_names_line_and_field(tmp_path, fields, message):
    write_problem(tmp_path, constraints=["rows < 8", "rows == x[-1].item()"])
    write(tmp_path / "workload.jsonl", f"{WORKLOAD}\n{json.dumps(json.loads(WORKLOAD) | {'uuid': 'b'} | fields)}")
    with pytest.raises(FileError, match=f"workload.jsonl, line 3: {message}"):
        load_problem(tmp_path)


def test_workloads_in_a_list(tmp_path):
    write(write_problem(tmp_path) / "workload.jsonl", f"[{WORKLOAD},{WORKLOAD.replace('small', 'again')}]")
    assert [workload.uuid for workload in load_problem(tmp_path).workloads] == ["small", "again"]


def test_sizes_move_expressions(tmp_path):
    assert draw(load_problem(write_problem(tmp_path), {"rows": 2, "half": 3}))[0].shape == (2, 6)
    with pytest.raises(ArgumentError, match="'width' cannot be set; scale_rows has rows, half"):
        load_problem(tmp_path, {"width": 2})


def test_limits(tmp_path):
    with pytest.raises(CapacityError, match=r"line 1: x of shape .* a tensor may take 32.0 GiB"):
        draw(load_problem(write_problem(tmp_path), {"rows": 10**12}))
    with (tmp_path / "workload.jsonl").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(FileError, match=r"a file may take 16.0 MiB"):
        load_problem(tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(tmp_path, dtype):
    [x] = draw(one_input(tmp_path, "x", dtype))
    assert (x.dtype, x.shape) == (DTYPES[dtype], (128, 64 if "float4" in dtype else 128))
    assert x.view(torch.uint8).unique().numel() > 1


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("x", lambda x: abs(x.std() - 1) < 0.05),
        ("up_proj2", lambda x: abs(x.std() * 128**0.5 - 1) < 0.05),
        ("input_layernorm_weight", lambda x: x.min() >= 0.5 and x.max() <= 1.5 and x.std() > 0.2),
        ("norm1_bias", lambda x: 0.2 < x.abs().max() <= 0.25),
        ("causal_mask", lambda x: not x.tril().any() and x[0, 1] == torch.finfo(x.dtype).min),
        ("drop_mask", lambda x: x.unique().tolist() == [0, 1]),
        ("rope_cos", lambda x: x.abs().max() <= 1 and x.mean() > 0.5),
        ("running_var", lambda x: x.min() >= 0.1),
        ("A_cumsum", lambda x: (x.diff() <= 0).all()),
        ("routing_weights", lambda x: torch.allclose(x.sum(-1), torch.ones(128))),
    ],
)
def test_names_choose_distributions(tmp_path, name, holds):
    assert holds(*draw(one_input(tmp_path, name)))


def custom(folder, name, body):
    reference = f"import torch\nrun = lambda x: x\ndef make(axes, device):\n    {body}"
    return one_input(folder, name, source={"type": "custom"}, reference=reference, custom_inputs_entrypoint="make")


def test_custom_inputs_are_fresh_even_if_they_seed(tmp_path):
    problem = custom(tmp_path, "x", "torch.manual_seed(0); return {'x': torch.rand(axes['width'], 128)}")
    assert torch.equal(draw(problem, 1)[0], draw(problem, 1)[0])
    assert not torch.equal(draw(problem, 1)[0], draw(problem, 2)[0])


@pytest.mark.parametrize(
    ("name", "fill", "varies"), [("w", 1, True), ("bias", 0, True), ("mask", 1, False), ("cache", 0, False)]
)
def test_custom_weights_of_ones_are_varied(tmp_path, name, fill, varies):
    [x] = draw(custom(tmp_path, name, f"return {{'{name}': torch.full((128, 128), {fill}.0)}}"))
    assert bool(x.std() > 0.1) == varies


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("return {}", FileError, "make should return a dictionary with a value for 'x'"),
        ("return axes['depth']", FileError, "reference, line 4: KeyError: 'depth'"),
        ("return torch.zeros(10**6, 10**6)", CapacityError, "a tensor may take"),
    ],
)
def test_a_broken_generator(tmp_path, body, error, message):
    with pytest.raises(error, match=message):
        draw(custom(tmp_path, "x", body))


def test_safetensors(tmp_path):
    stored = torch.randn(128, 128)
    save_file({"good": stored, "short": torch.ones(3), "half": stored.half()}, tmp_path / "données.safetensors")
    write(tmp_path / "cut.safetensors", "cut")

    def read(key, path="données.safetensors"):
        return draw(one_input(tmp_path / "a/b", "x", source={"type": "safetensors", "path": path, "tensor_key": key}))

    assert torch.equal(*read("good"), stored)
    for arguments, message in [
        (["short"], r"of shape \[3\]"),
        (["half"], "of type torch.float16"),
        (["absent"], "holds good, half, short"),
        (["good", "absent.safetensors"], "which is not in"),
        (["good", "cut.safetensors"], "is cut short"),
    ]:
        with pytest.raises(FileError, match=f"line 1: inputs.x.*{message}"):
            read(*arguments)
