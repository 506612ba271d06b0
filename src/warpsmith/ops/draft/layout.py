"""What the host tells the device about a round, and what comes back. round.cuh has the same structs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from warpsmith.ops.batch import MAX_DRAFTS
from warpsmith.ops.sample import NO_TOKEN, Drafts

GUESS_TOKENS = 2 * (1 + MAX_DRAFTS)  # the last that the host has, a round's worth that is in flight, and the drafts
END_TOKENS = 8


class Plan(NamedTuple):
    """One sequence's part in a round. It drafts from `guess` if that has its last token, and else by the model."""

    limit: int  # the length at which it ends
    model_drafts: int = 0
    guess_drafts: int = 0
    guess_start: int = 0  # the position of the guess's first token
    guess: Sequence[int] = ()
    end_tokens: Sequence[int] = ()  # nothing is accepted after one of these

    @property
    def drafts(self) -> int:
        """The most that it can have."""
        return max(self.model_drafts, self.guess_drafts)

    def packed(self) -> list[int]:
        guess, ends = self.guess, self.end_tokens[:END_TOKENS]
        padding = [NO_TOKEN] * GUESS_TOKENS
        return [*self[:4], *guess, *padding[len(guess) :], *ends, *padding[len(ends) : END_TOKENS]]

    @classmethod
    def unpack(cls, row: list[int]) -> Self:
        return cls(row[0], row[1], row[2], row[3], row[4:-END_TOKENS], row[-END_TOKENS:])


class Outcome(NamedTuple):
    """What a step gave one sequence: the accepted drafts, and then one more token."""

    tokens: list[int]
    drafted: int = 0
    by_model: bool = False

    @classmethod
    def unpack(cls, row: list[int]) -> Self:
        drafted, by_model, count, *tokens = row
        return cls(tokens[:count], drafted, bool(by_model))


class RoundBuffers(NamedTuple):
    """All are int32 and contiguous."""

    plans: Tensor  # [sequences, ...]: a packed `Plan` each
    outcomes: Tensor  # [sequences, ...]: a packed `Outcome` each
    tokens: Tensor  # these three are [sequences, width], as in `Drafts`
    positions: Tensor
    drawn: Tensor
    model_positions: Tensor  # [model steps, sequences]: of the token after which the model drafts, or -1

    @classmethod
    def zeros(cls, sequences: int, device: torch.device) -> Self:
        """Room for any round of up to so many sequences."""
        widths = len(Plan(0).packed()), 4 + MAX_DRAFTS, *[1 + MAX_DRAFTS] * 4
        return cls(*(torch.zeros(sequences, width, dtype=torch.int32, device=device) for width in widths))

    def view(self, sequences: int, width: int, model_steps: int) -> "RoundBuffers":
        def shaped(tensor: Tensor, rows: int, columns: int) -> Tensor:
            return tensor.view(-1)[: rows * columns].view(rows, columns)

        by_token = (shaped(tensor, sequences, width) for tensor in (self.tokens, self.positions, self.drawn))
        by_step = shaped(self.model_positions, model_steps, sequences)
        return RoundBuffers._make([self.plans[:sequences], self.outcomes[:sequences], *by_token, by_step])

    @property
    def drafts(self) -> Drafts:
        return Drafts(self.tokens, self.positions, self.drawn.view(-1))
