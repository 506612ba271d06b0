"""A hyper-connection in plain PyTorch: the specification, and the CPU's back end."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.formats import Weight
from warpsmith.ops.hyper.layer import HyperConnection, Mixed, Streams


def mix_streams(streams: Streams, layer: HyperConnection, linear: Callable[[Tensor, Weight], Tensor]) -> Mixed:
    """`linear` multiplies float32 rows by a weight."""
    values = streams.summed()
    _, count, hidden = values.shape
    normed = torch.rms_norm(values, [hidden], eps=layer.norm.epsilon).flatten(1) * layer.norm.weight
    shares = linear(functional.silu(linear(normed, layer.down) / count), layer.up).sigmoid()
    gates = None if layer.inject is None else 2 * (linear(normed, layer.inject) / count).sigmoid()
    return Mixed((shares * normed).view(values.shape).mean(1), values, gates)
