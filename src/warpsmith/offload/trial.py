"""The self-check of the kernels that copy experts, on a small pool of its own."""

import numpy as np
import torch

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Comparison, Inputs
from warpsmith.offload.pool import ExpertPool
from warpsmith.offload.prefetcher import ExpertPrefetcher
from warpsmith.offload.table import ExpertTable, blob_bytes

_EXPERTS, _ROWS, _COLUMNS = 6, 72, 136  # a matrix takes more than one block, and does not fill the last


def checked(gpu: jit.Gpu, device: torch.device) -> jit.Gpu:
    """The GPU for an `ExpertPool`. Its kernels are the same for any model."""
    return selfcheck.passing("offloading", gpu, device, lambda _: ("swap_experts and gather_experts",), _trial)


def _trial(gpu: jit.Gpu, inputs: Inputs) -> list[Comparison]:
    """The weights must come back whole after every expert has changed its place."""
    weights = [inputs.normal(_EXPERTS, _ROWS, _COLUMNS, dtype=torch.bfloat16) for _ in range(3)]
    originals, size = [weight.clone() for weight in weights], blob_bytes(weights)
    pool = ExpertPool(gpu, inputs.device, _EXPERTS, _EXPERTS // 2, size)
    table = ExpertTable(weights, pool, 0, ExpertPrefetcher(_EXPERTS * size, inputs.device))
    pool.swap(np.stack([np.flatnonzero(pool.offloaded()), np.flatnonzero(~pool.offloaded())], 1))
    for weight in weights:
        weight.zero_()
    table.gather()
    return [Comparison(weight.cpu(), original, 0.0) for weight, original in zip(weights, originals, strict=True)]
