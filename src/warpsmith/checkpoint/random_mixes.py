"""The formats of random weights, so that a model can be timed as a published file holds it, with no file."""

from typing import NamedTuple

from warpsmith.checkpoint.load_plan import WeightDef
from warpsmith.errors import ArgumentError
from warpsmith.formats import width_multiple
from warpsmith.formats.samples import format_named

# What llama.cpp's quantiser takes for a row that a type cannot divide into blocks.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"} | dict.fromkeys(("Q2_0", "Q2_K", "Q3_K"), "Q4_0")
_USUAL_FALLBACK = "IQ4_NL"


class Mix(NamedTuple):
    """A format for each kind of matrix. BF16 is plain."""

    gate_up: str  # of routed experts and dense MLPs
    down: str
    shared: str  # a shared expert's
    head: str
    embedding: str
    mixers: str  # and any other matrix
    routers: str = "BF16"

    def format_of(self, role: str, definition: WeightDef) -> str | None:
        if not definition.quantizable:
            return None
        wanted = self.routers if definition.sensitive else self._by_role(role)
        options = wanted, _FALLBACKS.get(wanted, _USUAL_FALLBACK)
        format = next((each for each in options if definition.shape[-1] % width_multiple(each) == 0), "BF16")
        return None if format == "BF16" else format

    def _by_role(self, role: str) -> str:
        match role.split(".")[-2:]:
            case ["moe" | "mlp", matrix]:
                return self.down if matrix == "down" else self.gate_up
            case ["shared", _]:
                return self.shared
            case _:
                return {"head": self.head, "embedding": self.embedding}.get(role, self.mixers)


NVIDIA = "NVFP4+FP8"  # as in nvidia/Qwen3.6-35B-A3B-NVFP4


def mix_named(name: str) -> Mix:
    """One format for all; GATE_UP/DOWN/REST, with F32 routers as in a GGUF file; or NVIDIA's mix."""
    if name.upper() == NVIDIA:
        return Mix("NVFP4", "NVFP4", "NVFP4", "NVFP4", "BF16", "FP8_BLOCK")
    match [format_named(part.strip()) for part in name.split("/")] if "+" not in name else []:
        case [only]:
            return Mix(only, only, only, only, only, only)
        case [gate_up, down, rest]:
            return Mix(gate_up, down, rest, rest, rest, rest, "F32")
    raise ArgumentError(f"the format is {name!r}, and should be one type, three as in Q4_K/Q5_K/Q8_0, or {NVIDIA}")
