import pytest
import torch

from tests.ops.compare import exact_norm, normal
from warpsmith.ops.norm import Norm, add_normed


def check(device, branched, width):
    def floats(*shape, seed, deviation=1):
        return normal(*shape, deviation=deviation, dtype=torch.float32, device=device, seed=seed)

    residual, first, second = (floats(3, width, seed=seed, deviation=3**seed) for seed in range(3))
    norms = [Norm(floats(width, seed=3 + index), epsilon) for index, epsilon in enumerate((0.1, 1.0, 5.0))]
    branches = (first, norms[1]), (second, norms[2])
    y = add_normed(residual, branches if branched else first, norms[0], 0.7)

    x = sum(exact_norm(*branch) for branch in branches) if branched else first
    torch.testing.assert_close(y, 0.7 * (residual + exact_norm(x, norms[0])).float())


@pytest.mark.parametrize(("branched", "width"), [(False, 128), (True, 2816)])
def test_kernel(device, branched, width):
    check(device, branched, width)


@pytest.mark.parametrize("branched", [False, True])
def test_reference(branched):
    check("cpu", branched, 24)
