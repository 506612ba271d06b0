"""How one sequence is sampled, and the state that a batch of them keeps on the device."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, Self

import numpy as np
import torch

from warpsmith.errors import ArgumentError, shown

GROUP_TOKENS = 128  # kGroupTokens in gumbel.cuh

NO_TOKEN = -1  # kNoToken in gumbel.cuh: what a row draws from logits that are NaN, infinite or all zero

MAX_ALTERNATIVES = 20  # that `top_logprobs` lists for a row

_LAYOUT = struct.Struct("<4fQq2f8x")  # Settings in gumbel.cuh
_COLDEST = 1e-6  # any colder is greedy: the noise would vanish in the rounding of the scores
_LARGEST = 1e30  # settings are held in FP32


def mask_bytes(vocabulary: int) -> int:
    """The size of a row with a bit for each token, padded to whole groups."""
    return -(-vocabulary // GROUP_TOKENS) * GROUP_TOKENS // 8


@dataclass(frozen=True)
class Sampling:
    """The penalties apply first, in this order, then the temperature, top-k, top-p and min-p, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        def check(name: str, kind: type, holds: Callable[[float], bool], wanted: str) -> None:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(getattr(self, name)):
                raise ArgumentError(f"{name} is {shown(value)}; it should be {wanted}", name)

        check("temperature", Real, lambda t: 0 <= t < _LARGEST, "a finite number from 0 up (0 is greedy)")
        check("top_k", Integral, lambda k: 0 <= k < 2**63, "an integer from 0 up (0 keeps every token)")
        check("top_p", Real, lambda p: 0 <= p <= 1, "a number from 0 to 1 (1 keeps every token)")
        check("min_p", Real, lambda p: 0 <= p <= 1, "a number from 0 to 1 (0 keeps every token)")
        check("repetition_penalty", Real, lambda r: 0 < r < _LARGEST, "a finite number above 0 (1 is none)")
        for name in "presence_penalty", "frequency_penalty":
            check(name, Real, lambda penalty: -2 <= penalty <= 2, "a number from -2 to 2 (0 is none)")
        check("seed", Integral, lambda seed: -(2**63) <= seed < 2**64, "an integer of at most 64 bits")

    @property
    def counted(self) -> bool:
        """Whether it needs to know how often each token has been drawn."""
        return bool(self.presence_penalty or self.frequency_penalty)

    def packed(self) -> bytes:
        return _LAYOUT.pack(
            self.temperature if self.temperature >= _COLDEST else 0.0,
            self.top_p,
            math.log(self.min_p) if self.min_p else -math.inf,
            self.repetition_penalty,
            int(self.seed) % 2**64,
            self.top_k,
            self.presence_penalty,
            self.frequency_penalty,
        )


class Settings(NamedTuple):
    """A `Sampling` as the device sees it."""

    temperature: float
    top_p: float
    log_min_p: float
    penalty: float
    seed: int
    top_k: int
    presence: float
    frequency: float

    @property
    def counted(self) -> bool:
        return bool(self.presence or self.frequency)

    @classmethod
    def unpack(cls, row: list[int]) -> Self:
        return cls(*_LAYOUT.unpack(bytes(row)))


class Rows(NamedTuple):
    """The sequences of a batch, each at its last token. `sample` moves them on by one."""

    tokens: torch.Tensor  # int32 [rows]
    positions: torch.Tensor  # int32 [rows]; -1 marks a padding row
    settings: torch.Tensor  # uint8 [rows, 48]
    seen: torch.Tensor  # uint8 [rows, bytes]: a bit for each token so far, in rows that have a repetition penalty

    @classmethod
    def of(cls, sequences: Sequence[tuple[Sequence[int], Sampling]], rows: int, vocabulary: int) -> Self:
        """On the host, from each sequence's tokens and settings, padded to `rows`."""
        bits = 8 * mask_bytes(vocabulary)
        tokens, positions = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        settings, seen = np.zeros((rows, _LAYOUT.size), np.uint8), np.zeros((rows, bits // 8), np.uint8)
        for row, (history, sampling) in enumerate(sequences):
            tokens[row], positions[row] = history[-1], len(history) - 1
            settings[row] = np.frombuffer(sampling.packed(), np.uint8)
            if sampling.repetition_penalty != 1:
                present = np.zeros(bits, np.bool_)
                present[np.asarray(history)] = True
                seen[row] = np.packbits(present, bitorder="little")
        return cls(*map(torch.from_numpy, (tokens, positions, settings, seen)))

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(tensor.to(device) for tensor in self))

    def view(self, rows: slice) -> "Rows":
        return Rows(*(tensor[rows] for tensor in self))


class Drafts(NamedTuple):
    """Each sequence's last token and the drafts that follow it, and the token that is drawn after each of them."""

    tokens: torch.Tensor  # int32 [sequences, width], contiguous unless the width is 1
    positions: torch.Tensor  # int32 [sequences, width], contiguous; -1 marks padding, for which nothing is drawn
    drawn: torch.Tensor  # int32 [sequences * width], of any stride


class Ranking(NamedTuple):
    """What `top_logprobs` writes for each row."""

    logprobs: torch.Tensor  # float32 [rows, 1 + alternatives]: of the token drawn, then of each of `tokens`
    tokens: torch.Tensor  # int32 [rows, alternatives]: the likeliest, best first, with ties to the lower id

    @classmethod
    def empty(cls, rows: int, vocabulary: int, device: torch.device) -> Self:
        alternatives = min(MAX_ALTERNATIVES, vocabulary)
        return cls(
            torch.empty(rows, 1 + alternatives, dtype=torch.float32, device=device),
            torch.empty(rows, alternatives, dtype=torch.int32, device=device),
        )

    def view(self, rows: slice) -> "Ranking":
        return Ranking(self.logprobs[rows], self.tokens[rows])
