"""How often a drafter has lately been right for one request."""

_PRIOR_WEIGHT = 4.0  # drafts
_DECAY = 0.97  # of the evidence, at each token


class Acceptance:
    def __init__(self, prior: float) -> None:
        self.rate, self._weight = prior, _PRIOR_WEIGHT

    def count(self, is_right: bool) -> None:
        self._weight = _DECAY * self._weight + 1
        self.rate += (bool(is_right) - self.rate) / self._weight

    def age(self, tokens: int) -> None:
        """After so many tokens with no draft, the text may be of another kind, so the next drafts count for more."""
        self._weight *= _DECAY**tokens
