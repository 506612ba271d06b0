"""Which experts should change places between the GPU and the host. It sees only counts, and touches no device."""

import numpy as np

ROUND_STEPS = 16  # decode steps between two looks at the counts
HALF_LIFE_STEPS = 128  # of a read's weight in an expert's score
# Counts vary by about their root. An absent expert must lead a resident one by this many times that, or chance alone
# would keep them moving.
LEAD = 1.5
# A swap holds the link about as long as a miss. So moving adds at most this share to the time that misses take.
SWAPS_A_MISS = 0.2


class Placement:
    """Gives the device's places to the experts that have been read most of late, whatever their layer."""

    def __init__(self, experts: int) -> None:
        self._scores = np.zeros(experts)
        self._allowance = 0.0

    def choose(self, reads: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """Rows of (an expert to bring in, one to send out), from each one's reads in the last round."""
        scores = self._scores = self._scores * 0.5 ** (ROUND_STEPS / HALF_LIFE_STEPS) + reads
        self._allowance = self._allowance % 1 + SWAPS_A_MISS * reads[absent].sum()

        # The best absent expert meets the worst resident one, the second best the second worst, and so on.
        ranked = np.argsort(scores, kind="stable")
        coming, going = ranked[absent[ranked]][::-1], ranked[~absent[ranked]]
        count = min(len(coming), len(going), int(self._allowance))
        pairs = np.stack([coming[:count], going[:count]], axis=1)
        gained, lost = scores[pairs].T
        return pairs.compress(gained - lost > LEAD * np.sqrt(gained + lost), axis=0)
