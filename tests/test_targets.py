"""Every kernel compiles for every supported GPU, in variants that the other tests have launched."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import launched
from warpsmith.jit import nvrtc
from warpsmith.jit.signature import read_parameters
from warpsmith.jit.variant import INCLUDE_PATH, PACKAGE, Variant, read_with_headers

ARCHES = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
ENOUGH_VARIANTS = 4  # a kernel gets more only for the sake of its types and switches
# The optimizer's examples are solutions for the judge, which nvcc builds in their own tests.
KERNELS = [source for source in sorted(PACKAGE.rglob("*.cu")) if not source.is_relative_to(PACKAGE / "optimizer")]


def includes(source, header):
    return (INCLUDE_PATH[0] / header).read_bytes() in read_with_headers([source], Variant(source, ()).include_path)


def arches_of(variant):
    """A source with both kinds of core has a switch for it."""
    switch = dict(variant.macros).get("HOPPER")
    return ["sm_90a"] if (switch == "true" if switch else includes(variant.source, "hopper.cuh")) else ARCHES


def as_number(spelling):
    try:
        return float(spelling.removesuffix("f"))
    except ValueError:
        return None


def settings_of(variant):
    """Its macros, less the sizes of a stack's parts, which would make nearly every variant a type of its own."""
    return {(name, re.sub(r", \d+, \d+>", ">", value) if name == "PARTS" else value) for name, value in variant.macros}


def selection(variants):
    """A few that hold every value of each type and switch, then what they can of each number's extremes."""
    settings = {setting for variant in variants for setting in settings_of(variant)}
    required = {setting for setting in settings if as_number(setting[1]) is None}
    wanted = set()
    for macro in {name for name, _ in settings - required}:
        values = sorted((as_number(value), value) for name, value in settings - required if name == macro)
        wanted |= {(macro, values[0][1]), (macro, values[-1][1])}
    chosen = []
    while required or not chosen or (wanted and len(chosen) < ENOUGH_VARIANTS):
        best = max(variants, key=lambda one: (len(required & settings_of(one)), len(wanted & settings_of(one))))
        chosen.append(best)
        required -= settings_of(best)
        wanted -= settings_of(best)
    return chosen


@pytest.mark.targets
@pytest.mark.parametrize("source", KERNELS, ids=lambda source: source.stem)
def test_compiles_for_every_gpu(source):
    variants = launched.variants_of(source)
    assert variants, f"no test has launched {source.name} since it last changed: run `make test`, or add one"
    groups = [[one for one in variants if arches_of(one) == arches] for arches in (ARCHES, ["sm_90a"])]
    jobs = [(one, arch) for group in groups if group for one in selection(group) for arch in arches_of(one)]
    with ThreadPoolExecutor(len(ARCHES)) as pool:
        for cubin in pool.map(lambda job: nvrtc.cubin(*job), jobs):
            assert f".text.{source.stem}\0".encode() in cubin, "the kernel should be named as its file"
            assert read_parameters(cubin)


def test_selection_holds_every_type_and_switch_and_is_small():
    variants = [
        Variant.of(PACKAGE / "any.cu", {"READER": f"Reader{reader}", "BIAS": bias, "HIDDEN": hidden})
        for reader in range(6)
        for bias in (False, True)
        for hidden in (64, 8, 2048, 512)
    ]
    chosen = selection(variants)
    settings = {setting for variant in chosen for setting in settings_of(variant)}
    assert len(chosen) == 6
    assert settings >= {("READER", f"Reader{reader}") for reader in range(6)}
    assert settings >= {("BIAS", "true"), ("BIAS", "false"), ("HIDDEN", "8"), ("HIDDEN", "2048")}
