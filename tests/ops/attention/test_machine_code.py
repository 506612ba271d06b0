"""What the compiler makes of the prefill kernels at full size. None of it shows in their results."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.ops.attention.calls import BF16, FP8
from warpsmith import jit
from warpsmith.jit import nvrtc
from warpsmith.ops.attention import prefill
from warpsmith.ops.attention.params import AttentionShape
from warpsmith.ops.attention.select import select

PATH = os.pathsep.join([f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin", os.environ.get("PATH", "")])
CUOBJDUMP = shutil.which("cuobjdump", path=PATH)
pytestmark = [pytest.mark.targets, pytest.mark.skipif(not CUOBJDUMP, reason="needs cuobjdump")]

SHAPES = {
    "64": AttentionShape(BF16, BF16, 8, 1, 64, 64, 32),
    "128": AttentionShape(BF16, BF16, 1, 1, 128, 128, 0),
    "192": AttentionShape(BF16, BF16, 1, 1, 192, 128, 0),
    "256": AttentionShape(BF16, BF16, 8, 1, 256, 256, 32),
    "512": AttentionShape(BF16, BF16, 8, 1, 512, 512, 32),
    "fp8 cache": AttentionShape(BF16, FP8, 8, 1, 128, 128, 32),
    "fp8 64": AttentionShape(FP8, FP8, 1, 1, 64, 64, 0),
    "fp8 128": AttentionShape(FP8, FP8, 1, 1, 128, 128, 0),
}


class Card(jit.Gpu):
    def _load(self, variant):
        return nvrtc.cubin(variant, self.arch)


def instructions(gpu, shape, folder):
    config = select(gpu, shape, None)
    (folder / "cubin").write_bytes(
        prefill.compiled(gpu, config, shape, (shape.page_size or config.block_n) * config.hopper)[0]
    )
    listing = subprocess.run(
        [CUOBJDUMP, "-sass", "-res-usage", folder / "cubin"],
        env={"PATH": PATH},
        capture_output=True,
        text=True,
        check=True,
    )
    assert not re.search(r"\b(STL|LDL)\b", listing.stdout), "it spills"
    return config, listing.stdout


@pytest.mark.parametrize(
    "shape", [*SHAPES.values(), AttentionShape(BF16, FP8, 8, 1, 512, 512, 32)], ids=[*SHAPES, "fp8 512"]
)
@pytest.mark.parametrize(("arch", "kilobytes"), [("sm_89", 99), ("sm_90a", 227)])
def test_the_portable_kernel_does_not_spill(arch, kilobytes, shape, tmp_path):
    assert "LDSM" in instructions(Card("card", arch, 128, kilobytes << 10, 50 << 20, False), shape, tmp_path)[1]


@pytest.mark.parametrize("name", SHAPES)
def test_hoppers_softmax_runs_while_a_product_does(name, tmp_path):
    gpu = Card("card", "sm_90a", 132, 227 << 10, 50 << 20, True, hopper=True)
    config, code = instructions(gpu, SHAPES[name], tmp_path)
    consumers = config.warps // 4
    # Products that ptxas had serialised would each have a fence and a wait.
    fences, waits = code.count("WARPGROUP.ARRIVE"), code.count("WARPGROUP.DEPBAR")
    if name == "fp8 128":  # where the products that run meanwhile are other warpgroups'
        assert (consumers, fences, waits) == (3, 2, 2)
    else:
        assert fences == waits == 4
        between_waits = code.partition("gsb0, 0x1")[2].partition("WARPGROUP.DEPBAR")[0]
        assert between_waits.count("MUFU.EX2") >= config.block_n // 2
    # A warpgroup that asks for more registers than the block was launched with would wait for ever.
    launched, copying, multiplying = (
        int(re.search(pattern, code)[1], 0)
        for pattern in (r"REG:(\d+)", r"USETMAXREG\.DEALLOC.*?(0x\w+)", r"USETMAXREG\.TRY_ALLOC.*?(0x\w+)")
    )
    assert copying + consumers * multiplying <= (1 + consumers) * launched
