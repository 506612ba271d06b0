"""The sizes that the kernels take. The decoder launches them without the public functions' checks."""

import torch

from warpsmith.checkpoint import AttentionSpec, LatentSpec, MixtureSpec, ModelSpec
from warpsmith.errors import ArgumentError, FileError
from warpsmith.model.memory import delta_heads
from warpsmith.ops import delta
from warpsmith.ops.attention import check_head_width, check_latent_widths
from warpsmith.ops.route.routing import MAX_EXPERTS, MAX_SLOTS


def check_for_kernels(spec: ModelSpec, cache_dtype: torch.dtype) -> None:
    try:
        for layer in spec.layers:
            attention = layer.attention
            if isinstance(attention, AttentionSpec):
                check_head_width(attention.width, cache_dtype)
            elif isinstance(attention, LatentSpec):
                check_latent_widths(attention.rank, attention.rotated_width, cache_dtype)
            else:
                delta.check_for_kernels(delta_heads(attention))
            for mixture in layer.mixtures:
                _check_routing(mixture)
    except ArgumentError as error:
        cache = " with an FP8 cache" if cache_dtype.itemsize == 1 else ""
        raise FileError(f"the model's {error}{cache}, so use the CPU") from None


def _check_routing(spec: MixtureSpec) -> None:
    if spec.experts > MAX_EXPERTS or spec.top_k > MAX_SLOTS:
        raise ArgumentError(
            f"router sends each token to {spec.top_k} of {spec.experts} experts; "
            f"on a GPU it should be at most {MAX_SLOTS} of at most {MAX_EXPERTS}"
        )
    if (spec.groups or 1) > MAX_SLOTS:
        raise ArgumentError(f"experts are in {spec.groups} groups; on a GPU they should be in at most {MAX_SLOTS}")
