"""The MoE layer: the public `moe`, and `feed_forward`, the same kernels with their prologue and epilogue."""

from warpsmith.ops.moe.experts import Activation, Experts, MoeLayer
from warpsmith.ops.moe.fused import feed_forward
from warpsmith.ops.moe.public import moe

__all__ = ["Activation", "Experts", "MoeLayer", "feed_forward", "moe"]
