"""The sizes and weights of a Gated DeltaNet layer, and the state that it keeps for each sequence."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.batch import MAX_DRAFTS
from warpsmith.ops.checks import check_tensor
from warpsmith.ops.norm import Norm

L2_NORM_EPSILON = 1e-6  # under the root of the L2 norm of queries and keys


class DeltaState(NamedTuple):
    """One slot for each sequence. A sequence at position 0 ignores what its slot holds, so slots are never cleared.

    A draft may be rejected, so it leaves `ssm_state` alone and logs its update, S = decay * S + outer(u, key). The next
    batch first applies the updates that lie before its own position, which are those that were accepted.
    """

    conv_state: Tensor  # [slots, conv_kernel + MAX_DRAFTS, channels]: a ring of the last inputs, by position
    ssm_state: Tensor  # float32 [slots, value heads, head_dim_v, head_dim_k]
    log: Tensor  # float32 [slots, value heads, MAX_DRAFTS, ...]: a draft's key, u and decay, padded to 16 bytes
    lengths: Tensor  # int32 [slots, value heads]: the tokens that `ssm_state` has seen; the log goes on from there


@dataclass(frozen=True)
class DeltaHeads:
    """The sizes of a layer. Each head of queries and keys serves a group of value heads.

    Hugging Face keeps a group together, so value head h has key head h // group. GGUF files of Qwen3.5 deal the groups
    out in turn, so it has h % key: they are `tiled`. Taking either order spares the columns of the output projection,
    which may be quantised, from being permuted.
    """

    key: int
    value: int
    head_dim_k: int
    head_dim_v: int
    conv_kernel: int = 4
    tiled: bool = False
    sigmoid_gate: bool = False  # sigmoid(z) gates the output, and not silu(z)

    def __post_init__(self) -> None:
        if min(self.key, self.value, self.head_dim_k, self.head_dim_v, self.conv_kernel) < 1 or self.value % self.key:
            raise ArgumentError(f"{self} should have positive sizes, and whole groups of value heads")

    @property
    def keys(self) -> int:
        return self.key * self.head_dim_k

    @property
    def values(self) -> int:
        return self.value * self.head_dim_v

    @property
    def channels(self) -> int:
        """The columns that are convolved: queries, keys and values."""
        return 2 * self.keys + self.values

    @property
    def columns(self) -> int:
        """A token's projection: the channels, the output's gates, then each value head's beta, then its decay.

        transformers calls the last three z, b and a.
        """
        return self.channels + self.values + 2 * self.value

    def slot_layout(self, dtype: torch.dtype) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
        """The shape and type of one slot of each tensor of a `DeltaState`, in a model of that type."""
        return (
            ((self.conv_kernel + MAX_DRAFTS, self.channels), dtype),
            ((self.value, self.head_dim_v, self.head_dim_k), torch.float32),
            ((self.value, MAX_DRAFTS, self.head_dim_k + self.head_dim_v + 4), torch.float32),
            ((self.value,), torch.int32),
        )


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """A layer's weights.

    It convolves the channels over time, applies SiLU, and L2-normalises queries and keys. Then each value head does

        S *= exp(decay_rate * softplus(a + decay_bias))
        S += sigmoid(b) * outer(value - S @ key, key)    # beta * delta
        output = norm(S @ query / sqrt(head_dim_k)) * silu(z)

    as in "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).
    """

    heads: DeltaHeads
    convolution: Tensor  # float32 [channels, conv_kernel]; the last tap weighs the token itself
    decay_rate: Tensor  # float32 [value heads], negative: -exp(A_log), which a GGUF stores as ssm_a
    decay_bias: Tensor  # float32 [value heads]: dt_bias
    norm: Norm  # over one value head

    def __post_init__(self) -> None:
        heads = self.heads
        tables = (
            ("convolution", self.convolution, (heads.channels, heads.conv_kernel)),
            ("decay_rate", self.decay_rate, (heads.value,)),
            ("decay_bias", self.decay_bias, (heads.value,)),
            ("the weight of norm", self.norm.weight, (heads.head_dim_v,)),
        )
        for name, table, shape in tables:
            if not check_tensor(name, table, shape, [torch.float32], self.convolution.device).is_contiguous():
                raise ArgumentError(f"{name} has strides {table.stride()}; it should be contiguous")
