"""Finds a model's parts, and times them where they run: inside the whole model, with the caches as it leaves them."""

import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpsmith.errors import ArgumentError, shown
from warpsmith.optimizer.capture.examples import Examples
from warpsmith.optimizer.capture.signature import Signature, describe
from warpsmith.optimizer.capture.tracing import Trace, Untraceable, kind_of, shared_copy, trace


class Site(NamedTuple):
    """The calls of one module with one signature."""

    module: str  # its path in the model
    signature: Signature


# It takes the site, the call's tensors, and a function that makes the call.
Handler = Callable[[Site, list[Tensor], Callable[[], Any]], Any]


def working_copy(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that shares the model's tensors."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is {shown(model)}; it should be a torch.nn.Module", "model")
    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod"):
        raise ArgumentError("model is compiled; it should be the plain module, which you can compile afterwards")
    try:
        return shared_copy(model).eval()
    except TypeError as error:
        raise ArgumentError(f"model should be one that copy.deepcopy can copy: {error}", "model") from error


@contextmanager
def intercepted(model: nn.Module, paths: Iterable[str], handler: Handler) -> Iterator[None]:
    """Inside, `handler` makes every call of these modules."""

    def wrap(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            tensors: list[Tensor] = []
            signature = describe((args, kwargs), tensors)
            return handler(Site(path, signature), tensors, functools.partial(forward, *args, **kwargs))

        return wrapper

    modules = {path: model.get_submodule(path) for path in paths}
    own = {path: vars(module).get("forward") for path, module in modules.items()}
    for path, module in modules.items():
        module.forward = wrap(path, module.forward)
    try:
        yield
    finally:
        for path, module in modules.items():
            del module.forward
            if forward := own[path]:
                module.forward = forward


class PartFinder:
    """Runs a model once to learn its calls, and traces those that it is asked about."""

    def __init__(self, model: nn.Module, examples: Examples) -> None:
        self._model = model
        self._kinds = functools.cache(lambda path: kind_of(model.get_submodule(path)))
        self._traces: dict[Hashable, Trace | str] = {}
        self.refusals: dict[str, str] = {}  # why a module is no part, by its path
        self._stacks: dict[tuple[Site, ...], None] = {}  # each call, after the calls that enclose it
        stack: list[Site] = []

        def record(site: Site, tensors: list[Tensor], call: Callable[[], Any]) -> Any:
            if tensors and torch.is_autocast_enabled(tensors[0].device.type):
                self.refusals[site.module] = "it runs under autocast"
                return call()
            stack.append(site)
            self._stacks[tuple(stack)] = None
            try:
                return call()
            finally:
                stack.pop()

        with intercepted(model, dict(model.named_modules()), record):
            examples.run(model)

    def outermost(
        self, classes: Collection[str] | None = None, accepts: Callable[[Trace], bool] = lambda traced: True
    ) -> dict[Site, Trace]:
        """The parts that lie inside no other. With `classes`, only modules of those count, and at any size."""
        parts = {}
        for stack in self._stacks:
            for site in stack:
                if classes is None or type(self._model.get_submodule(site.module)).__name__ in classes:
                    traced = self._trace(site, limited=classes is None)
                    if traced and accepts(traced):
                        parts[site] = traced
                        break
        return parts

    def _trace(self, site: Site, limited: bool) -> Trace | None:
        key = self._kinds(site.module), site.signature, limited
        if key not in self._traces:
            try:
                self._traces[key] = trace(self._model.get_submodule(site.module), site.signature, limited=limited)
            except Untraceable as reason:
                self._traces[key] = str(reason)
        if isinstance(found := self._traces[key], str):
            self.refusals[site.module] = found
            return None
        return found


class Profile:
    """The time of each part and of the gaps between them, as the least over several runs.

    The least is taken piece by piece, so an interruption spoils one piece of one run and not the whole run.
    """

    def __init__(self, model: nn.Module, examples: Examples, parts: Mapping[Site, Trace]) -> None:
        self._model, self._examples, self._parts = model, examples, parts
        self._clock = Clock(parts.values())
        self._least: defaultdict[tuple[Site | None, bool, int], float] = defaultdict(lambda: math.inf)

    def run(self) -> None:
        marks: list[tuple[Site | None, bool, Any]] = [(None, False, self._clock.mark())]

        def timed(site: Site, tensors: list[Tensor], call: Callable[[], Any]) -> Any:
            if site not in self._parts or marks[-1][1]:
                return call()
            marks.append((site, True, self._clock.mark()))
            try:
                return call()
            finally:
                marks.append((site, False, self._clock.mark()))

        with intercepted(self._model, {site.module for site in self._parts}, timed):
            self._examples.run(self._model)
        marks.append((None, False, self._clock.mark()))
        seen: Counter[tuple[Site | None, bool]] = Counter()
        for (site, inside, start), (_, _, end) in pairwise(marks):
            seen[site, inside] += 1
            piece = site, inside, seen[site, inside]
            self._least[piece] = min(self._least[piece], self._clock.between(start, end))

    @property
    def total(self) -> float:
        return sum(self._least.values())

    @property
    def seconds(self) -> dict[Site, float]:
        """The time of all the calls of each part."""
        seconds = dict.fromkeys(self._parts, 0.0)
        for (site, inside, _), least in self._least.items():
            if site and inside:
                seconds[site] += least
        return seconds


class Clock:
    """Marks moments on the device that runs these parts, without making the host wait for it."""

    def __init__(self, parts: Iterable[Trace]) -> None:
        devices = (traced.outputs[0].device for traced in parts)
        self._gpu = next((device for device in devices if device.type == "cuda"), None)

    def mark(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def between(self, start: Any, end: Any) -> float:
        if self._gpu is None:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
