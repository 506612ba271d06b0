"""SOL-ExecBench problems: a definition, and workloads that give its axes and inputs their values."""

import ast
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from warpsmith.errors import FileError
from warpsmith.judge.problem import code
from warpsmith.judge.problem.axes import Axes, Shape
from warpsmith.judge.problem.base import Input, Problem, Size, Workload, flatten_outputs
from warpsmith.judge.problem.documents import Document, read_document
from warpsmith.judge.problem.limits import AllocationGuard, MemoryBudget
from warpsmith.judge.problem.randomness import constant_value, random_input, random_tensor, seeded, varied
from warpsmith.judge.problem.schema import DTYPES, CustomInput, Definition, ScalarInput, StoredInput, WorkloadLine

DEFINITION = "definition.json"
WORKLOADS = "workload.jsonl"


@dataclass(frozen=True)
class _ResolvedWorkload:
    """A workload with the value of every axis and the shape of every tensor."""

    origin: str
    line: WorkloadLine
    axes: dict[str, int]
    inputs: dict[str, Shape | None]
    outputs: dict[str, Shape | None]

    @property
    def workload(self) -> Workload:
        return Workload(self.line.uuid, self.line.axes, self.line.tolerance, self.line.model_dump())


@dataclass(frozen=True)
class ExecBenchProblem(Problem):
    definition: Definition
    resolved: dict[str, _ResolvedWorkload]  # by uuid
    axes: Axes = field(compare=False, repr=False)
    varies_weights: bool = True  # whether weights of ones and biases of zeros are spread around those values

    @classmethod
    def read(cls, definition_path: Path, entries: Iterable[Document], sizes: Mapping[str, Size]) -> Self:
        """`entries` are the workloads' lines."""
        document = read_document(definition_path)
        definition = document.parse(Definition)
        _check_reference(definition, document)
        axes = Axes(definition, document)
        overrides = axes.overrides(sizes)
        resolved: dict[str, _ResolvedWorkload] = {}
        for entry in entries:
            line = entry.parse(WorkloadLine)
            if line.uuid in resolved:
                raise entry.error(("uuid",), f"is {line.uuid!r}, which an earlier workload has")
            resolved[line.uuid] = _resolve(
                definition, axes, line.model_copy(update={"axes": line.axes | overrides}), entry
            )
        folder, specs = definition_path.parent.absolute(), list(definition.inputs.items())
        if both := [name for name, spec in specs if spec.constant and spec.scratch]:
            raise document.error(
                ("inputs", both[0], "scratch"), "is true, and so is constant; it should be one of them"
            )
        return cls(
            definition.name,
            folder,
            definition.reference,
            tuple(sized.workload for sized in resolved.values()),
            definition,
            resolved,
            axes,
            modules=code.modules_beside(definition.reference, folder),
            constant_inputs=tuple(place for place, (_, spec) in enumerate(specs) if spec.constant),
            scratch_inputs=tuple(place for place, (_, spec) in enumerate(specs) if spec.scratch),
        )

    def at_unlisted_size(self, workload: Workload) -> Self | None:
        """A size just above the workload's, below the next listed one, and with the divisors that all of those have."""
        line = self.resolved[workload.uuid].line
        if any(isinstance(source, StoredInput) for source in line.inputs.values()):
            return None  # a file has one shape
        gaps = []
        for axis, size in line.axes.items():
            listed = {other.axes[axis] for other in self.workloads if axis in other.axes}
            step = math.gcd(*listed)
            above = min((other for other in listed if other > size), default=size)
            if between := range(size + step, min(above, 2 * size + 4 * step), step or 1):
                # An odd multiple fills no tile that the listed sizes do not all fill.
                gaps.append({axis: next((value for value in reversed(between) if value // step % 2), between[-1])})
        turn = self.workloads.index(workload) % max(len(gaps), 1)  # so that the workloads share out the axes
        for change in gaps[turn:] + gaps[:turn]:
            near = line.model_copy(update={"uuid": f"{line.uuid} {change}", "axes": line.axes | change})
            with suppress(FileError):  # it breaks a constraint, or an expression does not divide
                sized = _resolve(self.definition, self.axes, near, Document(self.path / WORKLOADS, "0", 0, None))
                return replace(self, workloads=(sized.workload,), resolved={near.uuid: sized})
        return None

    def as_published(self) -> Self:
        return replace(self, varies_weights=False)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.definition.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.definition.outputs)

    def declared_outputs(self, workload: Workload) -> list[tuple[Shape, torch.dtype]]:
        shapes = self.resolved[workload.uuid].outputs
        return [(shapes[name] or (), DTYPES[spec.dtype]) for name, spec in self.definition.outputs.items()]

    def declared_bytes(self, workload: Workload, device: torch.device) -> tuple[int, int]:
        sized = self.resolved[workload.uuid]
        budget = MemoryBudget(sized.origin, device)
        inputs, outputs = (
            sum(budget.take(name, shapes[name] or (), DTYPES[spec.dtype]) for name, spec in specs.items())
            for specs, shapes in ((self.definition.inputs, sized.inputs), (self.definition.outputs, sized.outputs))
        )
        return inputs, outputs

    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        sized = self.resolved[workload.uuid]
        self.declared_bytes(workload, device)
        with seeded(seed, device):
            custom = self._custom_inputs(sized, device)
            return [custom[name] if name in custom else self._input(name, sized, device) for name in sized.inputs]

    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        run = code.load_module(self.source, self._origin, self.modules).run
        names, declared = self.output_names, self.declared_outputs(workload)

        # Gradients stay off unless the reference takes some, since loading weights into a module would fail with them
        # on.
        takes_gradients = bool(re.search(r"\.backward\(|\bgrad\(", self.source))

        def reference(*inputs: Input) -> list[torch.Tensor]:
            with code.blaming(self._origin), torch.set_grad_enabled(takes_gradients):
                outputs = flatten_outputs(run(*inputs), names)
            if len(outputs) != len(names) or not all(isinstance(output, Input) for output in outputs):
                found = ", ".join(type(output).__name__ for output in outputs) or "nothing"
                raise FileError(f"{self._origin}: run returned {found}; it should return {', '.join(names)}")
            return [
                output if isinstance(output, torch.Tensor) else torch.tensor(output, dtype=dtype, device=device)
                for output, (_, dtype) in zip(outputs, declared, strict=True)
            ]

        return reference

    def output_mismatches(self, workload: Workload, outputs: Sequence[torch.Tensor]) -> Iterator[str]:
        declared = zip(self.output_names, self.declared_outputs(workload), outputs, strict=True)
        for name, (shape, dtype), output in declared:
            packed = dtype == torch.float4_e2m1fn_x2  # its last size may count values or bytes
            if output.dtype != dtype or (tuple(output.shape) != tuple(shape) and not packed):
                yield (
                    f"the definition declares {name} as {dtype} {list(shape)}, and the reference gives "
                    f"{output.dtype} {list(output.shape)}, which is what a solution must match"
                )

    @property
    def _origin(self) -> str:
        return f"{self.path / DEFINITION}: reference"

    def _input(self, name: str, sized: _ResolvedWorkload, device: torch.device) -> Input:
        spec, shape, source = self.definition.inputs[name], sized.inputs[name], sized.line.inputs.get(name)
        dtype = DTYPES[spec.dtype]
        if isinstance(source, ScalarInput):
            value: Input = source.value
            return value
        if isinstance(source, StoredInput):
            stored = read_stored(source, self.path, shape or (), dtype, f"{sized.origin}: inputs.{name}")
            return stored.item() if shape is None else stored.to(device, copy=True)
        if shape is None:
            return random_tensor((), dtype, device).item()
        tensor = random_input(name, spec.description or "", shape, dtype, device, vary=self.varies_weights)
        if self.definition.op_type == "sampling" and name == "probs" and dtype.is_floating_point:
            return tensor.softmax(-1)
        return tensor

    def _custom_inputs(self, sized: _ResolvedWorkload, device: torch.device) -> dict[str, Input]:
        sources, entry_point = sized.line.inputs, self.definition.custom_inputs_entrypoint
        names = [name for name, source in sources.items() if isinstance(source, CustomInput)]
        if not names or not entry_point:
            return {}
        generate = getattr(code.load_module(self.source, self._origin, self.modules), entry_point)
        scalars = {name: source.value for name, source in sources.items() if isinstance(source, ScalarInput)}
        with code.blaming(self._origin), AllocationGuard(MemoryBudget(sized.origin, device)):
            made = generate(sized.axes | scalars, device)
        for name in names:
            if not isinstance(made, Mapping) or not isinstance(made.get(name), Input):
                raise FileError(f"{self._origin}: {entry_point} should return a dictionary with a value for {name!r}")
        return {name: _custom_input(name, made[name], device, self.varies_weights) for name in names}


def _resolve(definition: Definition, axes: Axes, line: WorkloadLine, entry: Document) -> _ResolvedWorkload:
    values = axes.resolve(line.axes, entry)
    shapes = axes.shapes("inputs", values), axes.shapes("outputs", values)
    sized = _ResolvedWorkload(f"{entry.path}, line {entry.line}", line, values, *shapes)
    _check_inputs(definition, sized, entry)
    return sized


def _custom_input(name: str, value: Any, device: torch.device, vary: bool) -> Input:
    """Vary weights of ones and biases of zeros. Masks, caches and other zeros have a meaning, and are kept."""
    if not isinstance(value, torch.Tensor):
        scalar: Input = value
        return scalar
    tensor, name = value.detach().to(device), name.lower()
    fill = None if "mask" in name or not vary else constant_value(tensor)
    return varied(tensor) if fill == 1 or (fill == 0 and re.search("weight|bias|beta|shift", name)) else tensor


def _check_reference(definition: Definition, document: Document) -> None:
    try:
        tree = code.parse(definition.reference, "reference")
    except SyntaxError as error:
        raise document.error(("reference",), f"is not valid Python: {error.msg} on its line {error.lineno}") from None
    defined = code.defined_names(definition.reference)
    if "run" not in defined:
        raise document.error(("reference",), "should define a function named run")
    if (entry_point := definition.custom_inputs_entrypoint) and entry_point not in defined:
        raise document.error(("custom_inputs_entrypoint",), f"is {entry_point!r}, which the reference does not define")
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "run":
            parameters = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
            # Inputs go by position, so a tool that sorts keys would otherwise change the problem unnoticed.
            if parameters != list(definition.inputs) and set(parameters) == set(definition.inputs):
                raise document.error(("inputs",), f"should be in the order of run({', '.join(parameters)})")


def _check_inputs(definition: Definition, sized: _ResolvedWorkload, entry: Document) -> None:
    for name, source in sized.line.inputs.items():
        if name not in definition.inputs:
            raise entry.error(("inputs", name), f"is not one of the definition's: {', '.join(definition.inputs)}")
        if isinstance(source, CustomInput) and not definition.custom_inputs_entrypoint:
            raise entry.error(("inputs", name), "is custom, but the definition has no custom_inputs_entrypoint")
        if isinstance(source, ScalarInput) and sized.inputs[name]:
            raise entry.error(("inputs", name), "is a scalar, but the definition gives it a shape")
    for name, spec in definition.inputs.items():
        drawn = name not in sized.line.inputs or sized.line.inputs[name].type == "random"
        shape = sized.inputs[name]
        if drawn and DTYPES[spec.dtype] == torch.float4_e2m1fn_x2 and (not shape or shape[-1] % 2):
            raise entry.error(("inputs", name), "packs two values a byte, so its last size should be even")


def read_stored(
    stored: StoredInput, folder: Path, shape: tuple[int, ...], dtype: torch.dtype, where: str
) -> torch.Tensor:
    """Map an input from its safetensors file, without reading it. Errors name the field `where`."""
    path = _find(stored.path, folder)
    if path is None:
        raise FileError(f"{where}.path is {stored.path!r}, which is not in {folder} or a folder above it")
    subject = f"{where}.tensor_key is {stored.tensor_key!r}"
    try:
        with safe_open(path, framework="pt") as file:
            keys = file.keys()
            if stored.tensor_key not in keys:
                raise FileError(f"{subject}, but {path} holds {', '.join(keys[:8]) or 'nothing'}")
            found = file.get_slice(stored.tensor_key).get_shape()
            if found != list(shape):
                raise FileError(f"{subject}, of shape {found} in {path}; the definition says {list(shape)}")
            tensor: torch.Tensor = file.get_tensor(stored.tensor_key)
    except (SafetensorError, OSError) as error:
        raise FileError(f"{where}.path: {path} is cut short, a Git LFS pointer or not safetensors: {error}") from None
    if tensor.dtype != dtype:
        raise FileError(f"{subject}, of type {tensor.dtype} in {path}; the definition says {dtype}")
    return tensor


def _find(written: str, folder: Path) -> Path | None:
    """Look for a safetensors file. Its path starts at a data set's root, of which only the last part may be here."""
    path = Path(written.replace("\\", "/"))
    homes = [folder, *([Path(root)] if (root := os.environ.get("FLASHINFER_TRACE_DIR")) else [])]
    candidates = [root / path for root in (*homes, *folder.parents)]
    candidates += [home.joinpath(*path.parts[start:]) for home in homes for start in range(1, len(path.parts))]
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113 (never raises)
