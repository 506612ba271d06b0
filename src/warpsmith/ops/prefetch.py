"""The host's side of `prefetch.cuh`."""

import torch

from warpsmith import jit
from warpsmith.formats import WIDEST_LOAD, Weight, bulk

L2_SHARE = 0.35  # what still survives there until its kernel runs, beside the weights that stream past


def upcoming(weight: Weight | tuple[Weight, ...] | None) -> tuple[torch.Tensor | None, int]:
    """A kernel's `Upcoming` argument: as much of the start of `weight` as L2 will keep."""
    if weight is None:
        return None, 0
    data = bulk(weight[0] if isinstance(weight, tuple) else weight)
    gpu = jit.gpu_for(data.device)
    if gpu is None or not data.is_contiguous() or data.data_ptr() % WIDEST_LOAD:
        return None, 0
    return data, min(data.nbytes, int(gpu.l2_bytes * L2_SHARE)) // WIDEST_LOAD * WIDEST_LOAD
