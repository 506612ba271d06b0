"""What a model says about one Gated DeltaNet layer, and what the layer remembers of a sequence."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.checks import check_tensor
from warpsmith.ops.norm import Norm

LENGTH_EPSILON = 1e-6  # under the root that brings queries and keys to unit length


class DeltaState(NamedTuple):
    """A sequence at position 0 ignores what its slot holds, so neither tensor is ever cleared."""

    recent: Tensor  # [slots, taps, channels]: the convolution's last inputs, that of position p at p % taps
    memory: Tensor  # float32 [slots, value heads, value width, key width]


@dataclass(frozen=True)
class DeltaHeads:
    """Each head of queries and keys serves a group of value heads.

    Hugging Face keeps a group together, so value head h has key head h // group. GGUF files of Qwen3.5 deal the groups
    out in turn, so it has h % key: they are `tiled`. Taking either order spares the columns of the output projection,
    which may be quantised, from being permuted.
    """

    key: int
    value: int
    key_width: int
    value_width: int
    taps: int = 4  # of the convolution
    tiled: bool = False

    def __post_init__(self) -> None:
        if min(self.key, self.value, self.key_width, self.value_width, self.taps) < 1 or self.value % self.key:
            raise ArgumentError(f"{self} should have positive sizes, and whole groups of value heads")

    @property
    def keys(self) -> int:
        return self.key * self.key_width

    @property
    def values(self) -> int:
        return self.value * self.value_width

    @property
    def channels(self) -> int:
        """The columns that are convolved: queries, keys and values."""
        return 2 * self.keys + self.values

    @property
    def columns(self) -> int:
        """A token's projection: the channels, the output's gates, then each value head's strength, then its decay.

        transformers calls the last three z, b and a.
        """
        return self.channels + self.values + 2 * self.value

    def state_shapes(self, slots: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (slots, self.taps, self.channels), (slots, self.value, self.value_width, self.key_width)


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """Convolve the channels over time, apply SiLU, and bring queries and keys to unit length. Then in each value head

        memory *= exp(decay_rate * softplus(a + decay_bias))
        memory += sigmoid(b) * outer(value - memory @ key, key)
        output = norm(memory @ query / sqrt(key_width)) * silu(z)

    as in "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).
    """

    heads: DeltaHeads
    convolution: Tensor  # float32 [channels, taps]; the last tap weighs the token itself
    decay_rate: Tensor  # float32 [value heads], negative: -exp(A_log), which a GGUF stores as ssm_a
    decay_bias: Tensor  # float32 [value heads]: dt_bias
    norm: Norm  # over one value head

    def __post_init__(self) -> None:
        heads = self.heads
        tables = (
            ("convolution", self.convolution, (heads.channels, heads.taps)),
            ("decay_rate", self.decay_rate, (heads.value,)),
            ("decay_bias", self.decay_bias, (heads.value,)),
            ("the gain of norm", self.norm.weight, (heads.value_width,)),
        )
        for name, table, shape in tables:
            if not check_tensor(name, table, shape, [torch.float32], self.convolution.device).is_contiguous():
                raise ArgumentError(f"{name} has strides {table.stride()}; it should be contiguous")
