"""Random inputs, with the distributions that SOL-ExecBench's problems were written and calibrated for."""

import math
import random
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

ORDINARY_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

_INTEGER_RANGES = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}
_WIDE_INTEGER_RANGE = (-1024, 1024)
_FLOAT4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_DECAY_RANGES = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY_WORDS = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")

_generators = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, the global generators follow `seed`; afterwards they are as they were.

    Problems that seed PyTorch for themselves would get the same values on every draw, so such calls do nothing.
    """
    with _generators, ExitStack() as restore:
        generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()  # type: ignore[no-untyped-call]
            index = torch.cuda.current_device() if device.index is None else device.index
            generators.append(torch.cuda.default_generators[index])
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed % 2**64)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for owner, name in ((torch, "manual_seed"), (torch.cuda, "manual_seed"), (torch.cuda, "manual_seed_all")):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, lambda seed: torch.default_generator)
        yield


def random_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype in ORDINARY_FLOATS:
        return torch.randn(shape, dtype=dtype, device=device)
    if dtype == torch.float4_e2m1fn_x2:
        return _pack_float4(torch.randn(shape, device=device))
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).clamp_(-2, 2).to(dtype)
    return torch.randint(*_INTEGER_RANGES.get(dtype, _WIDE_INTEGER_RANGE), shape, dtype=dtype, device=device)


def random_input(
    name: str, description: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, vary: bool = True
) -> torch.Tensor:
    """An input's name and description choose its distribution. The first rule that fits wins."""
    if dtype not in ORDINARY_FLOATS:
        return random_tensor(shape, dtype, device)
    description = description.lower()
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if norm := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        value = 1.0 if norm[1] == "weight" else 0.0
        return _around(tensor, value) if vary else tensor.fill_(value)
    causal = name in ("attention_mask", "causal_mask") or ("attention mask" in description and "causal" in description)
    if causal and len(shape) >= 2 and shape[-1] == shape[-2]:
        return tensor.fill_(torch.finfo(dtype).min).triu_(1)
    if name in _BINARY_MASKS or (name.endswith("_mask") and any(word in description for word in _BINARY_WORDS)):
        return tensor.random_(0, 2)
    if name in ("cos", "cos_cached", "rope_cos", "sin", "sin_cached", "rope_sin"):
        angles = torch.randn(shape, device=device).clamp_(-math.pi, math.pi)
        return tensor.copy_(angles.cos_() if "cos" in name else angles.sin_())
    if re.fullmatch(r"(.*_)?(rstd|std|var)\d*|variance\d*|.*_variance", name):
        return tensor.normal_().abs_().add_(0.1)
    if name in _DECAY_RANGES:
        tensor.uniform_(*_DECAY_RANGES[name])
        return tensor.cumsum(-1) if name == "A_cumsum" else tensor
    from_softmax = "softmax" in description and "output" in description
    if from_softmax or name in ("attn_weights", "attention_weights", "routing_weights"):
        return tensor.copy_(torch.randn(shape, device=device).softmax(-1))
    if len(shape) >= 2 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return tensor.normal_().div_(math.sqrt(shape[-1]))
    return tensor.normal_()


def constant_value(tensor: torch.Tensor) -> float | None:
    """The one value that fills a floating-point tensor, if it has only one."""
    if tensor.dtype not in ORDINARY_FLOATS or tensor.numel() == 0:
        return None
    low, high = torch.aminmax(tensor)
    return low.item() if low == high and low.isfinite() else None


def varied(weight: torch.Tensor) -> torch.Tensor:
    """A weight filled with one value, spread around that value so that a solution cannot leave it out."""
    value = constant_value(weight)
    return weight if value is None else _around(weight.new_empty(weight.shape), value)


def _around(tensor: torch.Tensor, value: float) -> torch.Tensor:
    return tensor.uniform_(0.5, 1.5).mul_(value) if value else tensor.uniform_(-0.25, 0.25)


def _pack_float4(values: torch.Tensor) -> torch.Tensor:
    """Two E2M1 values a byte, the first in the low half: the last dimension is halved."""
    midpoints = torch.tensor(_FLOAT4_MIDPOINTS, device=values.device)
    codes = torch.bucketize(values.abs(), midpoints, out_int32=True).byte() | (values < 0).byte() << 3
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.float4_e2m1fn_x2)
