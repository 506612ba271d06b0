"""Rules about which tokens may come next in an answer. Each is a pure function of the answer so far."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np


class Constraint(ABC):
    """Only the engine's thread calls it. Grammars and the thinking budget, which know about text, are in `chat/`."""

    @abstractmethod
    def restrict(self, answer: list[int], allowed: np.ndarray) -> None:
        """Clears the bits of the tokens that may not follow `answer`, in uint8 `allowed`. It never clears them all.

        `answer` need not continue the previous call's, and may end with drafts that are not allowed.
        """

    def error_in(self, answer: list[int]) -> str | None:
        """Why `restrict` could go no further in `answer`, and so allowed only end tokens. Any thread may ask."""
        return None


class MinTokens(Constraint):
    """Holds back the end tokens, unless nothing else is allowed."""

    def __init__(self, count: int, end_tokens: Collection[int]) -> None:
        self._count, self._end_tokens = count, end_tokens

    def restrict(self, answer: list[int], allowed: np.ndarray) -> None:
        if len(answer) < self._count:
            narrow(allowed, ~bitmask(self._end_tokens, len(allowed)))


def bitmask(tokens: Collection[int], size: int) -> np.ndarray:
    """`size` bytes, with the bits of `tokens` set."""
    mask = np.zeros(size, np.uint8)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return mask


def narrow(allowed: np.ndarray, wanted: np.ndarray) -> None:
    """Keeps only the `wanted` tokens in `allowed`, if it has any of them."""
    if (both := allowed & wanted).any():
        allowed[:] = both
