"""A config's RoPE settings, reduced to one frequency for each rotated pair."""

import math
from collections.abc import Callable

import torch

from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import RopeSpec

# Scalings take the unscaled frequencies, and give the new ones and their amplitude.
Scaled = tuple[torch.Tensor, float]


def read_rope(
    config: Settings, width: int, *, partial: bool = False, rope: Settings | None = None
) -> tuple[RopeSpec, int]:
    """Read the RoPE of heads of `width`, and the longest context that it reaches.

    With `partial`, the config may rotate only a head's first values.
    `rope` is its section of the config, where that is not the usual one.
    """
    context, rope = config.integer("max_position_embeddings"), rope or _section(config)
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.error(key, "absent: this family has one RoPE for every layer")
    scaling = rope.choice(rope.spelling("rope_type", "type"), _SCALINGS, "default")
    holder = rope if "partial_rotary_factor" in rope else config
    share = holder.number("partial_rotary_factor", 1.0)
    if share != 1 and not partial and scaling is not _proportional:
        raise holder.error("partial_rotary_factor", "1: this family rotates whole heads")
    if share > 1 or (partial and (width * share < 2 or int(width * share) % 2)):
        raise holder.error("partial_rotary_factor", f"at most 1, and whole pairs of a head's {width} values")
    if scaling is _proportional:
        rope = rope.with_defaults({"partial_rotary_factor": share})
    else:
        width = int(width * share)

    holder = rope if "rope_theta" in rope else config
    theta = holder.number("rope_theta")
    if theta <= 1:
        raise holder.error("rope_theta", "above 1")
    key = "original_max_position_embeddings"
    original = (config if key in config else rope).integer(key, context)
    if scaling is _yarn:
        # Model cards say to add YaRN's section and leave max_position_embeddings as it was.
        factor = rope.number("factor", context / original)
        rope = Settings(rope.path, {**rope.values, "factor": factor}, rope.prefix)
        context = max(context, int(min(original * factor, 2**31 - 1)))

    # FP32 on purpose: these rounded frequencies are the ones that the model was trained with.
    frequencies = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    frequencies, amplitude = scaling(frequencies, rope, theta, original)
    return RopeSpec(tuple(frequencies.tolist()), amplitude), context


def whole_head_sharpening(config: Settings) -> float:
    """The factor by which DeepSeek's YaRN multiplies whole queries and keys, and not only their RoPE part."""
    rope = _section(config)
    if rope.get(rope.spelling("rope_type", "type"), "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _sharpening(rope.number("factor"), rope.number("mscale_all_dim"))


def _section(config: Settings) -> Settings:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _sharpening(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _unscaled(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    return frequencies / rope.number("factor"), 1.0


def _proportional(frequencies: torch.Tensor, rope: Settings, theta: float, original: int) -> Scaled:
    """Rotate only the fastest pairs."""
    turning = torch.arange(len(frequencies), device="cpu") < int(
        rope.number("partial_rotary_factor") * len(frequencies)
    )
    return frequencies * turning / rope.number("factor", 1.0), 1.0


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

    first, last = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(torch.arange(pairs, dtype=torch.float32, device="cpu"), max(first, 0), min(last, 2 * pairs - 1))

    rotated, whole = (rope.number(key, 0.0, zero=True) for key in ("mscale", "mscale_all_dim"))
    amplitude = _sharpening(factor, rotated) / _sharpening(factor, whole) if rotated and whole else _sharpening(factor)
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.number("attention_factor", amplitude)


def _ramp(values: torch.Tensor, start: float, end: float) -> torch.Tensor:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return ((values - float(start)) / float(end - start or 1e-3)).clamp(0, 1)


_SCALINGS: dict[str, Callable[[torch.Tensor, Settings, float, int], Scaled]] = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
