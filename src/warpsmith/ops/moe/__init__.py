"""The MoE layer: the public `moe`, and the engine's `feed_forward`, which fuses the norm, top-k and residual into it.

A token's choice of one expert is an *assignment*, and each of its `top_k` choices has a *slot*.
"""

from warpsmith.ops.moe.api import moe
from warpsmith.ops.moe.layer import Activation, Experts, MoeLayer
from warpsmith.ops.moe.sublayer import feed_forward, plan_of, route_tokens

__all__ = ["Activation", "Experts", "MoeLayer", "feed_forward", "moe", "plan_of", "route_tokens"]
