"""Sizes for the memory plan, beside those that the load plan and the cache specs give."""

import psutil
import torch

from warpsmith.checkpoint import ModelSpec

# Weights that are widened or expanded may take this much of the host's free memory, beside the cache and activations.
HOST_MEMORY_SHARE = 0.75


def fits_on_host(size: int) -> bool:
    return bool(size <= HOST_MEMORY_SHARE * psutil.virtual_memory().available)


def rope_bytes(spec: ModelSpec, tokens: int) -> int:
    """The size of the tables of sines and cosines for so long a context."""
    pairs = sum(len(rope.frequencies) for rope in (spec.rope, spec.window_rope) if rope)
    return 2 * torch.float32.itemsize * tokens * pairs
