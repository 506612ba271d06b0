"""Writes a group of parts as an SOL-ExecBench problem, and recognises those parts again from the problem."""

import json
import operator
import pprint
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.judge.problem import ExecBenchProblem, code
from warpsmith.judge.problem.base import flatten_outputs
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS
from warpsmith.optimizer.capture.tracing import Trace

# An element may differ by this share of its size, plus this share of its tensor's root mean square.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_COARSEST = 0.125  # for 8-bit floats
_MATCHED_RATIO = 0.999
_SAMPLE = 1 << 20  # elements of a tensor from which its mean and deviation are estimated

_GENERATOR = """

# Inputs are drawn with the range, mean and deviation that they have in the model.
# name: (shape, type, lowest, highest, mean, deviation). With no deviation, an input has only those two values.
INPUTS = {inputs}


def make_inputs(axes, device):
    made = {{}}
    for name, (shape, dtype, low, high, mean, deviation) in INPUTS.items():
        shape, dtype = [axes.get(size, size) for size in shape], getattr(torch, dtype)
        if deviation is None:
            values = torch.tensor([float(low), float(high)], dtype=torch.float64, device=device)
            values = values[(torch.rand(shape, device=device) < mean).long()]
        elif dtype.is_floating_point:
            values = torch.empty(shape, device=device).normal_(mean, deviation).clamp_(low, high)
        else:
            values = torch.randint(low, high + 1, shape, device=device)
        made[name] = values.to(dtype)
    return made
"""

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(traced: Trace) -> Shapes:
    """What tells one workload of a problem from another."""
    return tuple(operand.spec.dense_shape for operand in traced.inputs)


def family_of(traced: Trace) -> tuple[object, ...]:
    """Parts of one family can share a problem: they differ only in the sizes of their arguments."""
    inputs = (
        (o.spec.dtype, o.spec.device.type, o.spec.dense_shape if isinstance(o.origin, str) else len(o.spec.shape))
        for o in traced.inputs
    )
    return traced.source, *inputs


def workload_for(problem: ExecBenchProblem, traced: Trace) -> str | None:
    """The workload of a captured problem that is this part, if there is one."""
    declared = [spec.dtype for spec in problem.definition.inputs.values()]
    if not problem.source.startswith(traced.source) or declared != [_name(o.spec.dtype) for o in traced.inputs]:
        return None
    sized = problem.resolved.items()
    return next((uuid for uuid, one in sized if tuple(one.inputs.values()) == shapes_of(traced)), None)


def operands_of(traced: Trace, module: nn.Module, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The values of a trace's inputs in one call."""
    origins = [operand.origin for operand in traced.inputs]
    return [operator.attrgetter(origin)(module) if isinstance(origin, str) else tensors[origin] for origin in origins]


@dataclass(frozen=True)
class Distribution:
    low: float
    high: float
    mean: float  # for a tensor of two values, the share of the higher
    deviation: float | None  # None for a tensor of two values, such as a mask

    @classmethod
    def of(cls, tensor: Tensor, learned: bool) -> "Distribution":
        flat = tensor.detach().flatten()
        flat = flat if flat.dtype in TOLERANCES else flat.double()
        (low, high), sample = map(float, torch.aminmax(flat)), flat[:: 1 + flat.numel() // _SAMPLE].double()
        if not tensor.is_floating_point() and tensor.dtype != torch.bool:
            return cls(int(low), int(high), 0, 0)
        if low == high and learned and tensor.is_floating_point():  # a fresh norm's ones, or a bias of zeros
            width = abs(low) / 2 or 0.25
            return cls(low - width, high + width, low, width / 2)
        if tensor.dtype == torch.bool or ((sample == low) | (sample == high)).all():
            return cls(low, high, float((sample == high).double().mean()), None)
        sample = sample[sample.isfinite()]
        return cls(float(sample.min()), float(sample.max()), float(sample.mean()), float(sample.std()))

    def literal(self) -> tuple[object, ...]:
        """Values that `repr` can write. The range is exact, and is text where it is infinite."""
        ends = (end if abs(end) < torch.inf else str(end) for end in (self.low, self.high))
        return *ends, *(figure and float(f"{figure:.4g}") for figure in (self.mean, self.deviation))


class Unfit(Exception):
    """The parts cannot be judged on random inputs. The message says why."""


def has_free_output_sizes(workloads: Sequence[Trace]) -> bool:
    """Whether an output has a varying size that no input has, which a problem's axes could not tie to the inputs."""
    inputs = {sizes for tensor in _sizes([shapes_of(traced) for traced in workloads]) for sizes in tensor}
    outputs = _sizes([_output_shapes(traced) for traced in workloads])
    return any(len(set(sizes)) > 1 and sizes not in inputs for tensor in outputs for sizes in tensor)


def problem_files(
    name: str, description: str, classes: Sequence[str], workloads: Sequence[Trace], values: Sequence[Distribution]
) -> dict[str, str]:
    """The two files of a problem, with a workload for each trace. Raises `Unfit`."""
    axes: dict[tuple[int, ...], str] = {}  # a variable axis for each way in which a size varies over the workloads

    def declared(shapes: Sequence[Shapes]) -> list[list[int | str]]:
        return [
            [sizes[0] if len(set(sizes)) == 1 else axes.setdefault(sizes, f"n{len(axes)}") for sizes in tensor]
            for tensor in _sizes(shapes)
        ]

    first = workloads[0]
    inputs = {
        o.name: {"shape": shape, "dtype": _name(o.spec.dtype)}
        | ({"constant": True} if isinstance(o.origin, str) else {})
        for o, shape in zip(first.inputs, declared([shapes_of(traced) for traced in workloads]), strict=True)
    }
    shapes = declared([_output_shapes(traced) for traced in workloads])
    outputs = {
        f"output_{index}": {"shape": shape, "dtype": _name(spec.dtype)}
        for index, (spec, shape) in enumerate(zip(first.outputs, shapes, strict=True))
    }
    table = {
        name: (spec["shape"], spec["dtype"], *drawn.literal())
        for (name, spec), drawn in zip(inputs.items(), values, strict=True)
    }
    reference = first.source + _GENERATOR.format(inputs=pprint.pformat(table, width=120, sort_dicts=False))
    definition = {
        "name": name,
        "description": description,
        "captured_from": list(classes),
        "axes": {axis: {"type": "var"} for axis in axes.values()},
        "inputs": inputs,
        "outputs": outputs,
        "custom_inputs_entrypoint": "make_inputs",
        "reference": reference,
    }
    lines = []
    for index in range(len(workloads)):
        sizes = {axis: sizes[index] for sizes, axis in axes.items()}
        line = {
            "uuid": "-".join(map(str, [name, *sizes.values()])),
            "axes": sizes,
            "inputs": {name: {"type": "custom"} for name in inputs},
            "tolerance": _tolerance(reference, sizes, first.outputs[0].device),
        }
        lines.append(json.dumps(line) + "\n")
    return {DEFINITION: json.dumps(definition, indent=2) + "\n", WORKLOADS: "".join(lines)}


def tolerance_of(dtypes: Sequence[torch.dtype]) -> float:
    return max((TOLERANCES.get(dtype, _COARSEST) for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _tolerance(reference: str, sizes: dict[str, int], device: torch.device) -> dict[str, Any]:
    """Try the reference on one draw, and scale the tolerance to its outputs."""
    module = code.load_module(reference, "reference")
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        inputs = list(module.make_inputs(sizes, device).values())
        try:
            outputs, again = (flatten_outputs(module.run(*inputs)) for _ in range(2))
        except (RuntimeError, IndexError) as error:
            raise Unfit(f"it fails on random inputs: {error}") from None
    floats = [output.double() for output in outputs if output.is_floating_point()]
    if not all(output.isfinite().all() for output in floats):
        raise Unfit("it gives NaN or infinity on random inputs")
    share = tolerance_of([tensor.dtype for tensor in (*inputs, *outputs)]) if floats else 0.0
    size = min((float(output.square().mean().sqrt()) for output in floats), default=0.0)
    pairs = zip(outputs, again, strict=True)
    if not all(torch.allclose(one.double(), other.double(), share, share * size) for one, other in pairs):
        raise Unfit("it draws random numbers")
    return {"max_atol": float(f"{share * size:.2g}"), "max_rtol": share, "required_matched_ratio": _MATCHED_RATIO}


def _output_shapes(traced: Trace) -> Shapes:
    return tuple(spec.dense_shape for spec in traced.outputs)


def _sizes(shapes: Sequence[Shapes]) -> list[list[tuple[int, ...]]]:
    """For each tensor and each of its dimensions, the size in every workload."""
    return [list(zip(*tensor, strict=True)) for tensor in zip(*shapes, strict=True)]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
