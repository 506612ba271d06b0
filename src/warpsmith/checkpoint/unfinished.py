"""Recognises a download that was given its full size first and then broken off, so that it ends in zeros."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from warpsmith.errors import FileError

_BLOCK_BYTES = 1 << 16


def refuse_zero_tail(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Refuse a file that ends in a matrix of zeros. Such a model can run with no NaN, and would answer nonsense.

    `tensors` are views of one file, in its order. A sound file may end in biases that are zero.
    """
    for name, tensor in reversed(list(tensors.items())):
        blocks = torch.split(tensor.reshape(-1).view(torch.uint8), _BLOCK_BYTES)
        if any(block.any() for block in reversed(blocks)):
            return
        if tensor.ndim > 1 and tensor.numel():
            raise FileError(f"{path} holds only zeros from {name} on, like an unfinished download; download it again")
