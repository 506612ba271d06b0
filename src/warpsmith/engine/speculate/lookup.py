"""Drafts from a request's own text: what followed the last time that its latest tokens occurred."""

from bisect import bisect_right

import numpy as np

from warpsmith.engine.speculate.acceptance import Acceptance

_LONGEST = 32  # matches of at least this length count as equally good
_MAX_LEARNED = 16  # tokens in one update, which is long overdue if the batch has been too large for rounds
# The least length of each class of matches, and how often the token after such a match is taken to be right at first.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, _LONGEST)
_PRIORS = (0.15, 0.3, 0.4, 0.5, 0.6, 0.75, 0.85, 0.95)


class Lookup:
    """The longest suffix of one sequence that also occurs earlier in it, and of several such the latest.

    Each new token shows whether the match predicted it, so this learns its acceptance without any round being run.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._count = np.array(tokens, np.int32), len(tokens)
        self._acceptance = [Acceptance(prior) for prior in _PRIORS]
        self.length, self._next = self._search()  # `_next` is the index of the token that followed the match

    def update(self, tokens: list[int]) -> None:
        """Takes in the tokens that the sequence has gained."""
        if len(tokens) > len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * len(tokens))
        if (known := len(tokens) - _MAX_LEARNED) > self._count:
            self._tokens[self._count : known], self._count = tokens[self._count : known], known
            self.length, self._next = self._search()
        for token in tokens[self._count :]:
            is_right = self.length > 0 and token == self._tokens[self._next]
            if self.length:
                self._acceptance_of(self.length).count(is_right)
            self._tokens[self._count] = token
            self._count += 1
            self.length, self._next = (self.length + 1, self._next + 1) if is_right else self._search()

    def guess(self, count: int) -> list[int]:
        """The last token and those that should follow it, `count` in all. One that reaches the end starts over."""
        following: list[int] = self._tokens[self._next : self._count][:count].tolist()
        return [int(self._tokens[self._count - 1]), *following * (count // len(following) + 1)][:count]

    def chances(self, count: int) -> list[float]:
        """For each of the next tokens, the chance that it is guessed right if those before it are."""
        return [self._acceptance_of(self.length + ahead).rate for ahead in range(count)]

    def _acceptance_of(self, length: int) -> Acceptance:
        return self._acceptance[bisect_right(_LENGTHS, length) - 1]

    def _search(self) -> tuple[int, int]:
        tokens, last = self._tokens, self._count - 1
        ends, length, latest = np.flatnonzero(tokens[:last] == tokens[last]), 0, 0
        while len(ends) and length < _LONGEST:
            length, latest = length + 1, int(ends[-1])
            ends = ends[ends >= length]
            ends = ends[tokens[ends - length] == tokens[last - length]]
        return length, latest + 1
