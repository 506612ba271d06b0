"""For tests that run on each of the GEMM's two mainloops, or with a config of their choice."""

import copy
from contextlib import contextmanager

import pytest

from warpsmith import jit
from warpsmith.jit.devices import standing_in

both_mainloops = pytest.mark.parametrize(
    "mainloop", [pytest.param("sm80", marks=pytest.mark.restricted), pytest.param("sm90", marks=pytest.mark.hopper)]
)


@contextmanager
def with_config(device, choose):
    """Inside, kernels take `choose(rule, knobs)` as their config, on a GPU for which nothing is planned yet."""
    with pytest.MonkeyPatch.context() as patch, standing_in(copy.copy(jit.gpu_for(device)), device):
        patch.setattr(jit, "tuned", lambda gpu, kernel, key, rule, knobs, *rest: choose(rule, knobs))
        yield


def with_tiles(device, **tiles):
    """Inside, GEMMs take those of these values that they can, since small problems never get the large tiles."""

    def choose(rule, knobs):
        return rule._replace(**{name: size for name, size in tiles.items() if size in knobs.get(name, ())})

    return with_config(device, choose)
