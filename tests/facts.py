"""GPUs that only have facts, for the rules that choose tiles."""

from warpsmith.jit import Gpu


class Facts(Gpu):
    def _load(self, variant):
        raise NotImplementedError


def h100(**changes):
    facts = {"multiprocessors": 132, "shared_bytes": 227 << 10, "l2_bytes": 50 << 20, "dependent_launch": True}
    return Facts(**{"name": "H100", "arch": "sm_90a"} | facts | changes)
