"""Compares builds of the CPU's kernels that Python cannot load with this machine's own, which the tests check.

    python -m tests.cpu.other_builds

It needs an x86-64 machine with Debian's g++-aarch64-linux-gnu and qemu-user, and takes about two minutes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from warpsmith.formats import QUANT_FORMATS
from warpsmith.jit.cpu import OPTIONS
from warpsmith.jit.variant import PACKAGE

ARM = ["aarch64-linux-gnu-g++", "-static"]
BUILDS = {  # the compiler, and what runs its program
    "native": (["g++", "-march=native"], []),
    "Arm with dot products": ([*ARM, "-march=armv8.2-a+dotprod"], ["qemu-aarch64", "-cpu", "neoverse-n1"]),
    "Arm without": ([*ARM, "-march=armv8-a"], ["qemu-aarch64", "-cpu", "cortex-a72"]),
    "AddressSanitizer": (["g++", "-march=native", "-fsanitize=address", "-O1"], []),
    "ThreadSanitizer": (["g++", "-march=native", "-fsanitize=thread", "-O1"], ["setarch", "-R"]),
}
# A last bit of FP32 can change how a key is rounded into a 16-bit cache, so the last four results get more room.
PRODUCT_TOLERANCE, CACHED_TOLERANCE = 1e-5, 1e-3


def results_of(compiler, runner):
    layouts = [
        str(size) for it in QUANT_FORMATS.values() for size in (it.name, it.block, it.code_bytes, it.header_bytes)
    ]
    with tempfile.NamedTemporaryFile() as program:
        source = Path(__file__).with_name("exercise.cpp")
        program.file.close()
        subprocess.run([compiler[0], *OPTIONS, *compiler[1:], f"-I{PACKAGE}", source, "-o", program.name], check=True)
        words = np.frombuffer(subprocess.check_output([*runner, program.name, *layouts]), np.int32)
    while len(words):
        result, words = np.split(words[1:], [words[0]])
        yield result.view(np.float32).astype(np.float64)


def main():
    expected, failed = list(results_of(*BUILDS["native"])), False
    for name in sys.argv[1:] or list(BUILDS)[1:]:
        pairs = zip(results_of(*BUILDS[name]), expected, strict=True)
        errors = np.array([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs])
        worst = errors[:-4].max(), errors[-4:].max()
        failed |= not (worst[0] < PRODUCT_TOLERANCE and worst[1] < CACHED_TOLERANCE)
        print(f"{name}: {len(errors)} results, within {worst[0]:.1e}, or {worst[1]:.1e} through a 16-bit cache")
    sys.exit(failed)


if __name__ == "__main__":
    main()
