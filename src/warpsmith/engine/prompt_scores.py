"""The log-probabilities of a prompt's own tokens, which its prefill gives for the price of the model's head."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.engine.transfer import Download, to_device
from warpsmith.ops.sample import Ranking, top_logprobs

Logprobs = tuple[float, list[tuple[int, float]]]  # of a token, and the likeliest tokens in its place with theirs


def to_logprobs(logprobs: list[float], likeliest: list[int], alternatives: int) -> Logprobs:
    """From a row of a `Ranking`."""
    return logprobs[0], list(zip(likeliest, logprobs[1:], strict=True))[:alternatives]


class PromptScores:
    """The scores of every token of a prompt but the first. A position is computed once, even if it is preempted."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self._targets, self._alternatives = np.array(prompt[1:], np.int32), alternatives
        self._parts: list[tuple[int, Download]] = []  # each with the position at which it stops

    @property
    def scored(self) -> int:
        """The positions that are done. The cache may stand in for no others, since it keeps no logits."""
        return self._parts[-1][0] if self._parts else 0

    @property
    def is_done(self) -> bool:
        return self.scored == len(self._targets)

    def add(self, start: int, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> None:
        """Launches the work on a chunk's hidden states, in as many rows at a time as a decode step may have."""
        end = min(start + len(hidden), len(self._targets))
        for first in range(self.scored, end, MAX_SEQUENCES):
            stop = min(first + MAX_SEQUENCES, end)
            logits = head(hidden[first - start : stop - start])
            ranking = Ranking.empty(len(logits), logits.shape[1], logits.device)
            top_logprobs(logits, to_device(self._targets[first:stop], logits.device), ranking)
            self._parts.append((stop, Download(*ranking)))

    def read(self) -> list[Logprobs]:
        """They are all there once the answer has its first token."""
        rows = (row for _, part in self._parts for row in zip(*part.read(), strict=True))
        return [to_logprobs(logprobs, likeliest, self._alternatives) for logprobs, likeliest in rows]
