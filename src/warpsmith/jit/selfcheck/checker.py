"""Runs trials, and finds the form of a GPU on which an op's kernels pass."""

import copy
import functools
import logging
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from warpsmith.errors import DeviceError
from warpsmith.jit.gpu import PORTABLE_SHARED_BYTES, RTX_4090_SHARED_BYTES, Gpu
from warpsmith.jit.selfcheck import verdicts
from warpsmith.jit.selfcheck.compare import ROUNDING, Comparison, Inconclusive, Inputs
from warpsmith.jit.selfcheck.verdicts import Verdict
from warpsmith.jit.tuning import chip

# The kernel's name, and then all that it is compiled for. Its `repr` must be the same in every process.
Key = tuple[str, *tuple[Hashable, ...]]
Trial = Callable[[Gpu, Inputs], Sequence[Comparison]]
Value = TypeVar("Value")

_ADVICE = "Please run `warpsmith doctor --check` and send us its report."
_log = logging.getLogger(__name__)

_verdicts: dict[tuple[Gpu, Key], Verdict] = {}
_inconclusive: set[tuple[Gpu, Key]] = set()
_on_trial: ContextVar[tuple[str, Gpu] | None] = ContextVar("on_trial", default=None)
_record: ContextVar[list[Verdict] | None] = ContextVar("record", default=None)


def passing(op: str, gpu: Gpu, device: torch.device, key_of: Callable[[Gpu], Key | None], trial: Trial) -> Gpu:
    """`gpu` if the op's kernels pass the `trial` on it, or else the first lesser card on which they do.

    `key_of` gives None where the op launches no kernel itself. When a trial calls its op, this returns the GPU that is
    on trial.
    """
    if (running := _on_trial.get()) and running[0] == op:
        return running[1]
    failures = []
    for candidate in _candidates(gpu):
        if (key := key_of(candidate)) is None:
            return candidate
        verdict = _verdicts.get((candidate, key)) or _judge(op, candidate, device, key, trial)
        if verdict is None or verdict.passed:
            return candidate
        failures.append(verdict)
    raise DeviceError(f"no {op} kernel passes its self-check on {gpu.name}. {'; '.join(map(str, failures))}. {_ADVICE}")


def against_reference(run: Callable[[Gpu | None, Inputs], Sequence[Tensor]], rounding: float = 0.0) -> Trial:
    """The trial of an op whose inputs can all be made up. `run` calls it on a GPU, or with None calls its reference.

    A floating-point result may have met the rounding of its type, or else the given one if that is coarser.
    """

    def trial(gpu: Gpu, inputs: Inputs) -> list[Comparison]:
        same_inputs = inputs.on_cpu()
        actual, expected = run(gpu, inputs), run(None, same_inputs)
        return [
            Comparison(a, b, max(ROUNDING[a.dtype], rounding) if a.is_floating_point() else 0.0)
            for a, b in zip(actual, expected, strict=True)
        ]

    return trial


def trial_size(size: int, plan_of: Callable[[int], object], fewest: int, most: int) -> int:
    """The tokens or sequences for a trial: from `fewest` to `most`, as far as the plan for `size` stays the same."""
    plan = plan_of(size)
    if size > most and plan_of(most) == plan:
        return most
    while size < fewest and plan_of(size + 1) == plan:
        size += 1
    return size


@contextmanager
def recording() -> Iterator[list[Verdict]]:
    """Inside, no verdict is read from the disk or written to it, and the list gets each new one."""
    record: list[Verdict] = []
    with _set(_record, record):
        yield record


def _judge(op: str, gpu: Gpu, device: torch.device, key: Key, trial: Trial) -> Verdict | None:
    """It is None if this layer's weights allow no verdict. The next call with the key then tries again."""
    record = _record.get()
    verdict = verdicts.recall(gpu, key) if record is None else None
    if verdict is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if (gpu, key) in _inconclusive:
                return None
            raise DeviceError(
                f"{key[0]} has not had its self-check on {gpu.name}, which cannot run while a CUDA graph is "
                "captured; make the same call once before the capture"
            )
        try:
            verdict = _run(op, gpu, device, key, trial)
        except Inconclusive:
            _inconclusive.add((gpu, key))
            return None
        if record is None and not verdict.fault:  # a fault may be the machine's, such as a lack of memory
            verdicts.remember(gpu, key, verdict)
    if record is not None:
        record.append(verdict)
    elif not verdict.passed:
        _log.warning("A kernel failed its self-check, and will not be used. %s. %s", verdict, _ADVICE)
    return _verdicts.setdefault((gpu, key), verdict)


def _run(op: str, gpu: Gpu, device: torch.device, key: Key, trial: Trial) -> Verdict:
    # No two trials have the same inputs, or a kernel that writes nothing could find the right answer in freed memory.
    facts = key[0], chip(gpu), repr(key[1:])
    inputs = Inputs(device, zlib.crc32(repr((facts, gpu.hopper, gpu.has_tensor_cores)).encode()))
    try:
        with _set(_on_trial, (op, gpu)), torch.no_grad(), torch._C._DisableAutocast(), torch.device("cpu"):
            return Verdict(*facts, max(comparison.error() for comparison in trial(gpu, inputs)))
    except DeviceError as error:
        return Verdict(*facts, math.inf, str(error))


@functools.cache
def _candidates(gpu: Gpu) -> list[Gpu]:
    """The GPU, then the same with no wgmma, TMA or PDL, and then with no tensor cores either."""

    def lesser(shared_bytes: int, tensor_cores: bool) -> Gpu:
        card = copy.copy(gpu)
        card.restrict(shared_bytes, tensor_cores)
        return card

    candidates = [gpu]
    if gpu.hopper or gpu.has_pdl or gpu.shared_bytes > RTX_4090_SHARED_BYTES:
        candidates.append(lesser(RTX_4090_SHARED_BYTES, tensor_cores=True))
    if gpu.has_tensor_cores:
        candidates.append(lesser(PORTABLE_SHARED_BYTES, tensor_cores=False))
    return candidates


@contextmanager
def _set(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
