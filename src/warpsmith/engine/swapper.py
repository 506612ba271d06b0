"""Moves experts between the GPU and the host, in between decode steps, as their use changes.

Kernels count on the device, and a swap is a launch in the steps' own stream. So it needs no event to keep clear of a
step that is already queued, and the host waits for nothing.
"""

from collections.abc import Sequence

import numpy as np

from warpsmith.engine.transfer import Download
from warpsmith.offload import ExpertPool
from warpsmith.offload.policy import ROUND_STEPS, PlacementPolicy

# Counts are read so many launches after they were asked for. The host has by then had that step's tokens.
_LAG_STEPS = 2


class ExpertSwapper:
    def __init__(self, pools: Sequence[ExpertPool]) -> None:
        self._pools = pools
        self._policies = [PlacementPolicy(len(pool.reads)) for pool in pools]
        self._seen = [np.zeros(pool.reads.shape, np.uint32) for pool in pools]
        self._counts: Download | None = None
        self._steps = 0

    def after_step(self) -> None:
        """Whatever runs next begins with an embedding, so no kernel that reads experts overlaps a swap."""
        self._steps += 1
        if self._steps % ROUND_STEPS == 0:
            self._counts = Download(*(pool.reads for pool in self._pools))
        elif self._steps % ROUND_STEPS == _LAG_STEPS and self._counts is not None:
            counts, self._counts = self._counts.wait(), None
            for pool, policy, seen, now in zip(self._pools, self._policies, self._seen, counts, strict=True):
                reads = now.numpy().view(np.uint32) - seen  # right even where a count has wrapped around
                seen += reads
                if len(pairs := policy.choose(reads.sum(1), pool.offloaded())):
                    pool.swap(pairs)
