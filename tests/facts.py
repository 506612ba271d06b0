"""GPUs that only have facts, for the rules that choose tiles."""

from warpsmith.jit import Gpu, tuning


class Facts(Gpu):
    def _load(self, variant):
        raise NotImplementedError


def h100(**changes):
    facts = {"num_sms": 132, "shared_bytes": 227 << 10, "l2_bytes": 50 << 20, "has_pdl": True}
    facts["hopper"] = not changes.get("restricted")
    return Facts(**{"name": "H100", "arch": "sm_90a"} | facts | changes)


def restart():
    """Forget the tables, as a new process would."""
    for remembering in (tuning._shipped, tuning._users, tuning._warn):
        remembering.cache_clear()
