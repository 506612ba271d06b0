"""Mixture-of-experts language models on one GPU, at the limit of its memory system."""

import importlib
from typing import TYPE_CHECKING, Any

from warpsmith.errors import WarpsmithError

if TYPE_CHECKING:
    from warpsmith.chat import Completion, Engine, load
    from warpsmith.formats import Quantized, quantize
    from warpsmith.judge.solution.loading import load_solution
    from warpsmith.ops.attention.api import attention, mla_decode
    from warpsmith.ops.linear import linear
    from warpsmith.ops.moe import moe
    from warpsmith.ops.route import route
    from warpsmith.optimizer.capture.applying import apply
    from warpsmith.optimizer.capture.capturing import capture

__all__ = [
    "Completion",
    "Engine",
    "Quantized",
    "WarpsmithError",
    "apply",
    "attention",
    "capture",
    "linear",
    "load",
    "load_solution",
    "mla_decode",
    "moe",
    "quantize",
    "route",
]

# Imported at first use: PyTorch takes seconds, which `warpsmith --help` should not.
_HOMES = {
    "Quantized": "formats",
    "apply": "optimizer.capture.applying",
    "attention": "ops.attention.api",
    "capture": "optimizer.capture.capturing",
    "linear": "ops.linear",
    "Completion": "chat",
    "Engine": "chat",
    "load": "chat",
    "load_solution": "judge.solution.loading",
    "mla_decode": "ops.attention.api",
    "moe": "ops.moe",
    "quantize": "formats",
    "route": "ops.route",
}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("warpsmith.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'warpsmith' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"warpsmith.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
