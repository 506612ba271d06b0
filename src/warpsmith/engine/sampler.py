"""The sampling state of a batch, on the device, and what comes back from it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from warpsmith.engine.sequence import Logprobs, Sequence
from warpsmith.engine.transfer import Download, to_device, upload
from warpsmith.ops.sample import Ranking, Rows, rank, sample


class Flight(NamedTuple):
    """Work that has been launched, and will give each of `batch` a token."""

    batch: list[Sequence]
    results: Download  # the tokens, and a `Ranking` if any of the batch wants one

    def land(self) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Waits for the work."""
        tokens, *ranking = self.results.read()
        for row, sequence in enumerate(self.batch):
            if sequence.alternatives is None:
                yield sequence, tokens[row], None
            else:
                (own, *logprobs), likeliest = (table[row] for table in ranking)
                yield sequence, tokens[row], (own, list(zip(likeliest, logprobs, strict=True))[: sequence.alternatives])


class Sampler:
    """Its tensors never move, so graphs may use them."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        self.rows = Rows.of([], rows, vocabulary).to(device)
        self.ranked = False  # whether any of the loaded batch wants log-probabilities
        self._counts = torch.empty(rows, vocabulary, dtype=torch.int32, device=device)
        self._ranking = Ranking.empty(rows, vocabulary, device)

    def load(self, batch: list[Sequence], size: int) -> None:
        """Put each of `batch` at its last token, and pad it to `size` rows."""
        vocabulary = self._counts.shape[1]
        rows = Rows.of([(sequence.tokens, sequence.sampling) for sequence in batch], size, vocabulary)
        for source, target in zip(rows, self.rows.first(size), strict=True):
            upload(source, target)
        self.ranked = any(sequence.alternatives is not None for sequence in batch)

        # An answer is far shorter than a row of counts, so it travels and the device counts.
        drawn = [
            row * vocabulary + np.array(sequence.answer, np.int32)
            for row, sequence in enumerate(batch)
            if sequence.sampling.counted
        ]
        if drawn:
            places = to_device(np.concatenate(drawn), self._counts.device)
            self._counts[: len(batch)].zero_().view(-1).index_add_(0, places, torch.ones_like(places))

    def draw(self, logits: torch.Tensor, ranked: bool) -> None:
        size = len(logits)
        rows = self.rows.first(size)
        sample(logits, rows, self._counts[:size])
        if ranked:
            rank(logits, rows.tokens, self._ranking.first(size))

    def flight(self, batch: list[Sequence]) -> Flight:
        """Start the last draw on its way to the host."""
        ranking = self._ranking.first(len(batch)) if self.ranked else ()
        return Flight(batch, Download(self.rows.tokens[: len(batch)], *ranking))
