"""Joins kernels that are fastest on different workloads into one solution, which chooses by the inputs' size.

The result is an attempt like any other: it is judged, and leads only if it wins a duel.
"""

import math
import re
from collections.abc import Sequence
from itertools import groupby, pairwise

from warpsmith.judge.problem import ExecBenchProblem
from warpsmith.judge.solution import Solution
from warpsmith.judge.solution.schema import PLAIN_BINDING, SourceFile
from warpsmith.optimizer.archive import as_judged
from warpsmith.optimizer.ledger import Ledger
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import DISPATCH, Attempt, Proposal

_CANDIDATES = 8  # for each workload

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"][^>"\n]+[>"])', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_KNOB_COMMENT = re.compile(r"[ \t]*(//|#)[ \t]*knob:.*")

_CALL = """\
// Calls a kernel's `run`, with the stream if it takes one.
template <class Run, class Stream, class... Arguments>
void call_kernel(Run run, Stream stream, Arguments... arguments) {
  if constexpr (std::is_invocable_v<Run, Arguments...>) {
    run(arguments...);
  } else {
    run(arguments..., stream);
  }
}
"""

Range = tuple[float, Attempt]  # an attempt takes the sizes below this, and above the range before


def dispatcher(ledger: Ledger, problem: int, target: Target) -> tuple[Proposal, int] | None:
    """A dispatcher and its parent, if some other attempt surely beats the leading kernel on some workload."""
    definition = target.problem
    leader = next((score for score in ledger.leaders(problem) if score.worker != DISPATCH), None)
    if not leader or target.choices or not isinstance(definition, ExecBenchProblem):
        return None
    base = ledger.attempt(leader.number)
    if not (family := _family(base)) or len(base.outcome.workloads) < 2:
        return None
    by_size: dict[int, Attempt] = {}
    for place, (workload, own) in enumerate(zip(definition.workloads, base.outcome.workloads, strict=True)):
        faster = (number for number, low in ledger.fastest_on(problem, place, _CANDIDATES) if low > (own.high or low))
        chosen = next((other for other in map(ledger.attempt, faster) if _family(other) == family), base)
        size = sum(
            math.prod(shape) for shape in definition.resolved[workload.uuid].inputs.values() if shape is not None
        )
        by_size[size] = chosen if by_size.get(size, chosen).number == chosen.number else base
    runs = [list(sizes) for _, sizes in groupby(sorted(by_size), key=lambda size: by_size[size].number)]
    if len(runs) < 2:
        return None
    limits = [*(math.isqrt(below[-1] * above[0]) + 1 for below, above in pairwise(runs)), math.inf]
    ranges = [(limit, by_size[sizes[0]]) for limit, sizes in zip(limits, runs, strict=True)]
    join = _python if base.proposal.solution.is_python else _native
    note = f"attempts {', '.join(str(attempt.number) for _, attempt in ranges)}, from the smallest size to the largest"
    return Proposal(join(ranges, definition), note=note), base.number


def _family(attempt: Attempt) -> str | None:
    """Kernels of one family can be joined: each is one file, and they are built and called alike."""
    solution = attempt.proposal.solution
    joinable = (solution.is_python or solution.spec.binding == PLAIN_BINDING) and len(solution.sources) == 1
    if attempt.worker == DISPATCH or not joinable or re.search(r"\bprepare\s*\(", solution.sources[0].content):
        return None
    return solution.spec.model_dump_json(
        exclude={"entry_point", "languages"} if solution.is_python else {"entry_point"}
    )


def _kernels(ranges: Sequence[Range]) -> dict[str, Solution]:
    """Each kernel with its knobs fixed, by its name in the dispatcher."""
    kernels = {f"attempt_{attempt.number}": as_judged(attempt.proposal) for _, attempt in ranges}
    return {name: one.with_entry_source(_KNOB_COMMENT.sub("", one.sources[0].content)) for name, one in kernels.items()}


def _solution(like: Solution, entry: str, files: dict[str, str], languages: Sequence[str]) -> Solution:
    spec = like.spec.model_copy(update={"entry_point": f"{entry}::run", "languages": tuple(languages)})
    sources = tuple(SourceFile(path=path, content=content) for path, content in files.items())
    return Solution(name=DISPATCH, spec=spec, sources=sources)


def _python(ranges: Sequence[Range], problem: ExecBenchProblem) -> Solution:
    kernels = _kernels(ranges)
    tensors = [index for index, spec in enumerate(problem.definition.inputs.values()) if spec.shape is not None]
    lines = [f"from .{name} import {kernel.entry_function} as {name}" for name, kernel in kernels.items()]
    lines += ["", "", "def run(*arguments):", f"    size = {' + '.join(f'arguments[{n}].numel()' for n in tensors)}"]
    for limit, attempt in ranges:
        call = f"return attempt_{attempt.number}(*arguments)"
        lines += [f"    if size < {limit}:", f"        {call}"] if limit < math.inf else [f"    {call}"]
    files = {"dispatch.py": "\n".join(lines) + "\n"} | {f"{n}.py": one.sources[0].content for n, one in kernels.items()}
    languages = dict.fromkeys(language for kernel in kernels.values() for language in kernel.spec.languages)
    return _solution(next(iter(kernels.values())), "dispatch.py", files, list(languages))


def _native(ranges: Sequence[Range], problem: ExecBenchProblem) -> Solution:
    """One file, with each kernel in a namespace. Their headers come first, so including them there adds nothing."""
    kernels = _kernels(ranges)
    first = next(iter(kernels.values()))
    cuda, texts = first.entry_file.endswith(".cu"), {name: one.sources[0].content for name, one in kernels.items()}
    headers = dict.fromkeys(
        ['"warpsmith.h"', *(header for text in texts.values() for header in _INCLUDE.findall(text))]
    )
    lines = [f"#if __has_include({header})\n#include {header}\n#endif" for header in headers]
    for name, text in texts.items():
        macros = dict.fromkeys(_DEFINE.findall(text))
        lines += ["", f"namespace {name} {{", _INCLUDE.sub("", text).strip(), f"}}  // namespace {name}"]
        lines += [f"#undef {macro}" for macro in macros]

    specs = [*problem.definition.inputs.values(), *problem.definition.outputs.values()]
    inputs = len(problem.definition.inputs)
    types = [
        "ws::Tensor" if spec.shape is not None or index >= inputs else "double" if "float" in spec.dtype else "int64_t"
        for index, spec in enumerate(specs)
    ]
    parameters = [f"{kind} a{index}" for index, kind in enumerate(types)] + ["cudaStream_t stream"] * cuda
    size = " + ".join(f"a{index}.numel()" for index, kind in enumerate(types[:inputs]) if kind == "ws::Tensor")
    lines += ["", _CALL, f"void run({', '.join(parameters)}) {{", f"  const int64_t size = {size};"]
    arguments = ", ".join(["stream" if cuda else "nullptr", *(f"a{index}" for index in range(len(types)))])
    for limit, attempt in ranges:
        name = f"attempt_{attempt.number}"
        call = f"call_kernel({name}::{kernels[name].entry_function}, {arguments});"
        lines.append(f"  if (size < {limit}) return {call}" if limit < math.inf else f"  {call}")
    entry = "dispatch.cu" if cuda else "dispatch.cpp"
    return _solution(first, entry, {entry: "\n".join([*lines, "}"]) + "\n"}, first.spec.languages)
