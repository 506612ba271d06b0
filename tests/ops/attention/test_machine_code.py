"""What the compiler makes of the fused kernels at full size. None of it shows in their results."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.ops.attention.calls import BF16, FP8
from warpsmith import jit
from warpsmith.jit import nvrtc
from warpsmith.ops.attention import fused
from warpsmith.ops.attention.fused.tiles import Form, tiles_for

PATH = os.pathsep.join([f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin", os.environ.get("PATH", "")])
CUOBJDUMP = shutil.which("cuobjdump", path=PATH)
pytestmark = [pytest.mark.targets, pytest.mark.skipif(not CUOBJDUMP, reason="needs cuobjdump")]

FORMS = {
    "64": Form(BF16, BF16, BF16, 64, 64, 8, 32),
    "128": Form(BF16, BF16, BF16, 128, 128, 1, 0),
    "192": Form(BF16, BF16, BF16, 192, 128, 1, 0),
    "256": Form(BF16, BF16, BF16, 256, 256, 8, 32),
    "512": Form(BF16, BF16, BF16, 512, 512, 8, 32),
    "fp8 cache": Form(BF16, FP8, BF16, 128, 128, 8, 32),
    "fp8 64": Form(FP8, FP8, BF16, 64, 64, 1, 0),
    "fp8 128": Form(FP8, FP8, BF16, 128, 128, 1, 0),
}


class Card(jit.Gpu):
    def _load(self, variant):
        return nvrtc.cubin(variant, self.arch)


def instructions(gpu, form, folder):
    tiles = tiles_for(gpu, form)
    (folder / "cubin").write_bytes(fused._kernel(gpu, form, tiles, (form.page_size or tiles.keys) * tiles.hopper)[0])
    listing = subprocess.run(
        [CUOBJDUMP, "-sass", "-res-usage", folder / "cubin"],
        env={"PATH": PATH},
        capture_output=True,
        text=True,
        check=True,
    )
    assert not re.search(r"\b(STL|LDL)\b", listing.stdout), "it spills"
    return tiles, listing.stdout


@pytest.mark.parametrize("form", [*FORMS.values(), Form(BF16, FP8, BF16, 512, 512, 8, 32)], ids=[*FORMS, "fp8 512"])
@pytest.mark.parametrize(("arch", "kilobytes"), [("sm_89", 99), ("sm_90a", 227)])
def test_the_portable_kernel_does_not_spill(arch, kilobytes, form, tmp_path):
    assert "LDSM" in instructions(Card("card", arch, 128, kilobytes << 10, 50 << 20, False), form, tmp_path)[1]


@pytest.mark.parametrize("name", FORMS)
def test_hoppers_softmax_runs_while_a_product_does(name, tmp_path):
    gpu = Card("card", "sm_90a", 132, 227 << 10, 50 << 20, True, hopper=True)
    tiles, code = instructions(gpu, FORMS[name], tmp_path)
    # Products that ptxas had serialised would each have a fence and a wait.
    fences, waits = code.count("WARPGROUP.ARRIVE"), code.count("WARPGROUP.DEPBAR")
    if name == "fp8 128":  # where the products that run meanwhile are other warpgroups'
        assert (tiles.warpgroups, fences, waits) == (3, 2, 2)
    else:
        assert fences == waits == 4
        between_waits = code.partition("gsb0, 0x1")[2].partition("WARPGROUP.DEPBAR")[0]
        assert between_waits.count("MUFU.EX2") >= tiles.keys // 2
    # A warpgroup that asks for more registers than the block was launched with would wait for ever.
    launched, copying, multiplying = (
        int(re.search(pattern, code)[1], 0)
        for pattern in (r"REG:(\d+)", r"USETMAXREG\.DEALLOC.*?(0x\w+)", r"USETMAXREG\.TRY_ALLOC.*?(0x\w+)")
    )
    assert copying + tiles.warpgroups * multiplying <= (1 + tiles.warpgroups) * launched
