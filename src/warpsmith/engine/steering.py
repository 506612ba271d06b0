"""Logit biases and token masks, which the host works out while the device runs the forward pass."""

import numpy as np
from torch import Tensor

from warpsmith.engine.sequence import Sequence
from warpsmith.engine.transfer import to_device
from warpsmith.ops.sample import NO_TOKEN, mask_bytes

# The sequence of a row of logits, and its tokens before that row which `Sequence.tokens` lacks.
Row = tuple[Sequence, list[int]]


def steer(logits: Tensor, rows: list[Row]) -> tuple[Tensor, Tensor | None]:
    """The logits to sample from and the tokens that are allowed. Logits past the last of `rows` are padding."""
    return _biased(logits, [sequence for sequence, _ in rows]), _allowed(logits, rows)


def _biased(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    biases = [(row, sequence.logit_bias) for row, sequence in enumerate(sequences) if sequence.logit_bias]
    if not biases:
        return logits
    device = logits.device
    rows = to_device(np.concatenate([np.full(len(bias.tokens), row) for row, bias in biases]), device, np.int64)
    tokens = to_device(np.concatenate([bias.tokens for _, bias in biases]), device, np.int64)
    values = to_device(np.concatenate([bias.values for _, bias in biases]), device, np.float32)
    values *= logits.any(1)[rows]  # a row of zeros stays one, so that the sampler sees the fault
    return logits.index_put((rows, tokens), logits[rows, tokens] + values)


def _allowed(logits: Tensor, rows: list[Row]) -> Tensor | None:
    if not any(sequence.constraints for sequence, _ in rows):
        return None
    count, vocabulary = logits.shape
    allowed = np.zeros((count, mask_bytes(vocabulary)), np.uint8)
    allowed[:, : vocabulary // 8] = 0xFF
    allowed[:, vocabulary // 8 :][:, :1] = (1 << vocabulary % 8) - 1
    for mask, (sequence, unseen) in zip(allowed, rows, strict=False):
        if sequence.constraints and NO_TOKEN not in unseen and sequence.end_tokens.isdisjoint(unseen):
            answer = sequence.answer + unseen
            for constraint in sequence.constraints:
                constraint.restrict(answer, mask)
    return to_device(allowed, logits.device, np.uint8)
