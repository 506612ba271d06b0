"""The sizes and small weights of a layer of n-gram embeddings, and the state that it keeps for each sequence."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warpsmith.ops.batch import MAX_DRAFTS


class NgramShape(NamedTuple):
    streams: int
    hidden: int
    ngram_size: int  # of the longest. It is the convolution's dilation too.
    heads: int  # as many for 2-grams as for 3-grams, and so on
    conv_kernel: int
    boundary: int  # the token that stands for whatever lies before it, or before the sequence

    @property
    def history(self) -> int:
        """How many earlier tokens a token's result depends on."""
        return max((self.conv_kernel - 1) * self.ngram_size, self.ngram_size - 1)

    @property
    def ring(self) -> int:
        """The positions that a state holds. With room for drafts, rejecting them loses nothing that is still needed."""
        return self.history + 1 + MAX_DRAFTS


class NgramState(NamedTuple):
    """One slot for each sequence, with position p at p % ring. Nothing before position 0 is read, or cleared."""

    tokens: Tensor  # int32 [slots, ring]
    conv_state: Tensor  # [slots, ring, streams * hidden]: the convolution's inputs


@dataclass(frozen=True, eq=False)
class Ngrams:
    """Head h of the n-gram that ends at token t reads this row of the table:

        (t[0] * multipliers[0] ^ t[-1] * multipliers[1] ^ ...) % head_sizes[h] + head_offsets[h]

    The rows are projected to a key for each stream, and one value. Then each stream x takes

        score = query_norm(x) . key_norm(key) / sqrt(hidden)
        gated = sigmoid(sign(score) * sqrt(|score|)) * value
        x += gated + silu(convolution over time of conv_norm(gated))
    """

    shape: NgramShape
    hash: Tensor  # int64: the multipliers, then head_sizes, then head_offsets
    query_norm: Tensor  # these three are float32 [streams * hidden]
    key_norm: Tensor
    conv_norm: Tensor
    convolution: Tensor  # float32 [streams * hidden, conv_kernel]; the last tap weighs the token itself
    epsilon: float
