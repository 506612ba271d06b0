"""The policy that chooses which experts to swap between the GPU and the host. It sees only counts of reads."""

import numpy as np

ROUND_STEPS = 16  # decode steps between two looks at the counts
HALF_LIFE_STEPS = 128  # of a read's weight in an expert's score
# Counts vary by about their square root. An offloaded expert must lead a resident one by this many times that, or
# chance alone would keep them moving.
LEAD = 1.5
# A swap occupies PCIe about as long as a miss does. So swapping adds at most this share to the time that misses take.
SWAPS_PER_MISS = 0.2


class PlacementPolicy:
    """Keeps on the device the experts that were read most often in recent steps, whatever their layer."""

    def __init__(self, experts: int) -> None:
        self._scores = np.zeros(experts)
        self._swap_budget = 0.0

    def choose(self, reads: np.ndarray, offloaded: np.ndarray) -> np.ndarray:
        """Rows of (an expert to bring in, one to send out), from each one's reads in the last round."""
        scores = self._scores = self._scores * 0.5 ** (ROUND_STEPS / HALF_LIFE_STEPS) + reads
        self._swap_budget = self._swap_budget % 1 + SWAPS_PER_MISS * reads[offloaded].sum()

        # The best offloaded expert meets the worst resident one, the second best the second worst, and so on.
        ranked = np.argsort(scores, kind="stable")
        incoming, outgoing = ranked[offloaded[ranked]][::-1], ranked[~offloaded[ranked]]
        count = min(len(incoming), len(outgoing), int(self._swap_budget))
        pairs = np.stack([incoming[:count], outgoing[:count]], axis=1)
        gained, lost = scores[pairs].T
        return pairs.compress(gained - lost > LEAD * np.sqrt(gained + lost), axis=0)
