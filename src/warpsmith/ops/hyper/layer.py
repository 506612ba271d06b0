"""The residual streams, and the weights through which a block reads and writes them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warpsmith.formats import Weight
from warpsmith.ops.norm import Norm


class Streams(NamedTuple):
    """The residual streams, which are `values + gates * update`. The next kernel to read them does that sum."""

    values: Tensor  # float32 [tokens, streams, hidden]
    update: Tensor | None = None  # float32 [tokens, hidden]: the last block's output
    gates: Tensor | None = None  # float32 [tokens, streams]

    def summed(self) -> Tensor:
        if self.update is None or self.gates is None:
            return self.values
        return self.values.addcmul(self.gates[:, :, None], self.update[:, None])


class Mixed(NamedTuple):
    x: Tensor  # [tokens, hidden], in the model's type: the block's input
    values: Tensor  # the streams, summed
    gates: Tensor | None  # for the block's output, if there is an `inject`


@dataclass(frozen=True, eq=False)
class HyperConnection:
    """With n the streams after an RMS norm of each, and S their number:

    x     = mean over the streams of sigmoid(up @ silu(down @ n / S)) * n
    gates = 2 * sigmoid(inject @ n / S)
    """

    streams: int
    norm: Norm  # its weight is [streams * hidden]
    down: Weight  # [rank, streams * hidden]
    up: Weight  # [streams * hidden, rank]
    inject: Tensor | None  # [streams, streams * hidden]; the one before the head has none
