"""When and how PyTorch's own products compute a layer."""

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.ops.checks import without_autocast
from warpsmith.ops.moe import schedule
from warpsmith.ops.moe.experts import Experts
from warpsmith.ops.moe.reference import all_at_once, reference

LIBRARY_ARCH = "sm_100"
LIBRARY_PAIRS = 2 * schedule.MAX_PAIRS


def library_is_faster(gpu: jit.Gpu, experts: Experts, ids: Tensor) -> bool:
    """Whether PyTorch's grouped product takes this layer, with instructions that the matrix core lacks."""
    return (
        ids.numel() > LIBRARY_PAIRS
        and gpu.arch == LIBRARY_ARCH
        and not gpu.restricted
        and experts.down.shape[0] < 1024
        and ids.is_cuda
        and all(isinstance(w, Tensor) and w.dtype == torch.bfloat16 and formats.is_aligned(w) for w in experts[:3])
    )


@without_autocast
def by_sorting(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor) -> Tensor:
    return reference(x, experts, ids, weights, all_at_once) if x.is_cuda else reference(x, experts, ids, weights)
