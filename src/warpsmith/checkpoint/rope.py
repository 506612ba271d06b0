"""A config's RoPE settings, reduced to one frequency for each rotated pair."""

import math
from collections.abc import Callable

import torch

from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import RopeSpec

# Scalings take the unscaled frequencies, and give the new ones and their amplitude.
Scaled = tuple[torch.Tensor, float]


def read_rope(config: Settings, width: int) -> tuple[RopeSpec, int]:
    """The rotation of heads of `width`, and the longest context that it reaches."""
    context = config.integer("max_position_embeddings")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.error(key, "absent: Warpsmith uses one RoPE for every layer")
    for settings in (config, rope):
        if settings.number("partial_rotary_factor", 1.0) != 1.0:
            raise settings.error("partial_rotary_factor", "1: this family rotates whole heads")

    holder = rope if "rope_theta" in rope else config
    theta = holder.number("rope_theta")
    if theta <= 1:
        raise holder.error("rope_theta", "above 1")
    key = "original_max_position_embeddings"
    original = (config if key in config else rope).integer(key, context)
    scaling = rope.choice(rope.spelling("rope_type", "type"), _SCALINGS, "default")
    if scaling is _yarn:
        # Model cards say to add YaRN's section and leave max_position_embeddings as it was.
        factor = rope.number("factor", context / original)
        rope = Settings(rope.path, {**rope.values, "factor": factor}, rope.prefix)
        context = max(context, int(min(original * factor, 2**31 - 1)))

    # FP32 on purpose: these rounded frequencies are the ones that the model was trained with.
    frequencies = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    frequencies, amplitude = scaling(frequencies, rope, theta, original)
    return RopeSpec(tuple(frequencies.tolist()), amplitude), context


def _unscaled(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    return frequencies / rope.number("factor"), 1.0


def _llama3(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    """Slow down the pairs that turn few times over the original context, and blend by that count."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.error("high_freq_factor", f"at least low_freq_factor, {few}")
    turns = frequencies * (original / math.tau)
    return torch.lerp(frequencies / rope.number("factor"), frequencies, _ramp(turns, few, many)), 1.0


def _yarn(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    """As Llama 3, but blend by the pair's index, and sharpen attention to make up for the longer context."""
    factor, pairs = rope.number("factor"), len(frequencies)

    def pair_that_turns(key: str, default: float) -> float:
        turns = rope.number(key, default, zero=True) or default
        return pairs * (math.log(original / math.tau) - math.log(turns)) / math.log(theta)

    def sharpening(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))

    first, last = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(torch.arange(pairs, dtype=torch.float32, device="cpu"), max(first, 0), min(last, 2 * pairs - 1))

    rotated, whole = (rope.number(key, 0.0, zero=True) for key in ("mscale", "mscale_all_dim"))
    amplitude = sharpening(rotated) / sharpening(whole) if rotated and whole else sharpening(1.0)
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.number("attention_factor", amplitude)


def _ramp(values: torch.Tensor, start: float, end: float) -> torch.Tensor:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return ((values - float(start)) / float(end - start or 1e-3)).clamp(0, 1)


_SCALINGS: dict[str, Callable[[torch.Tensor, Settings, float, int], Scaled]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
