"""The host's side of `prefetch.cuh`."""

import torch

from warpsmith import jit
from warpsmith.formats import WIDEST_LOAD

L2_SHARE = 0.35  # what still survives there until its kernel runs, beside the weights that stream past


def upcoming(weight: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    """A kernel's `Upcoming` argument: as much of the start of `weight` as L2 will keep."""
    if weight is None or not weight.is_contiguous() or weight.data_ptr() % WIDEST_LOAD:
        return None, 0
    gpu = jit.gpu_for(weight.device)
    room = int(gpu.l2_bytes * L2_SHARE) if gpu else 0
    return weight, min(weight.nbytes, room) // WIDEST_LOAD * WIDEST_LOAD
