import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.mark.slow
def test_the_example_follows_the_stock_curve_on_the_kernels(device, launches):
    ours, stock = runpy.run_path(str(EXAMPLE))["main"](["--steps", "12", "--batch", "2", "--length", "48"])
    assert stock[-1] < stock[0] - 1
    assert ours == pytest.approx(stock, abs=0.02)
    assert {"intermediate_gradient", "input_gradient", "weight_gradient"} <= set(launches)
