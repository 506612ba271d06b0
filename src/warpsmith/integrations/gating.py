"""Tell which of our activations another library's gate computes, by trying it.

Names and flags cannot be trusted for this: a family may override its gate with a clamp that no flag mentions,
and mistaking that for plain SiLU would be wrong only on rare, large values.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from warpsmith.ops.moe.layer import ACTIVATIONS, Activation

# Close together where the curves differ, then far enough out to meet any clamp.
_MAGNITUDES = (0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 5.0, 10.0, 1e2, 1e4, 1e6)

# The two forms of GELU differ by up to 5e-4, and two ways to write one of them by about 1e-7.
_TOLERANCE = 1e-5


def identify(gate: Callable[[Tensor, Tensor], Tensor], inner: int, alpha: float, limit: float) -> Activation | None:
    """The activation that equals `gate(gates, ups)` on tensors [rows, inner], if there is one."""
    values = torch.tensor(_MAGNITUDES, dtype=torch.float32, device="cpu")
    values = torch.cat([-values, values])
    pairs = torch.cartesian_prod(values, values)
    rows = -(-len(pairs) // inner)
    gates, ups = pairs[torch.arange(rows * inner, device="cpu") % len(pairs)].view(rows, inner, 2).unbind(-1)
    try:
        theirs = gate(gates.clone(), ups.clone())
    except RuntimeError:  # it has learned weights of its own, on another device or of another type
        return None
    for name in ACTIVATIONS:
        activation = Activation(name, alpha, limit) if name == "swiglu_oai" else Activation(name)
        ours = activation(gates, ups)
        if ((theirs - ours).abs() <= _TOLERANCE * (ours.abs() + ups.abs())).all():
            return activation
    return None
