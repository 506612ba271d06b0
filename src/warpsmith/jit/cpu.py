"""C++ for this machine's CPU, compiled at first use and cached like the GPU's kernels."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from warpsmith import progress
from warpsmith.errors import DeviceError
from warpsmith.jit import cache
from warpsmith.jit.variant import INCLUDE_PATH, read_with_headers

NATIVE = ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native",)

# No -ffast-math: a NaN has to reach the sampler. Only loops are vectorised, or GCC would do so to pairs of pointers.
_OPTIMISATIONS = "-O2", "-ftree-vectorize", "-fno-tree-slp-vectorize", "-ffp-contract=fast", "-fno-math-errno"
OPTIONS = ("-std=c++17", *_OPTIMISATIONS, "-fno-strict-aliasing", "-w")
_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden")


def find_compiler() -> str:
    """The C++ compiler that CXX names, or else the first of the usual ones that is installed."""
    chosen = os.environ.get("CXX")
    for name in [chosen] if chosen else ["g++", "c++", "clang++"]:
        if found := shutil.which(name):
            return str(Path(found).absolute())
    raise DeviceError(f"{chosen or 'g++'} is not installed")


def load_library(source: Path, options: Sequence[str] = NATIVE) -> ctypes.CDLL:
    """Compile `source` with these options, which choose the instruction set and define macros, and load it."""
    folders = (*INCLUDE_PATH, source.parent)
    command = [find_compiler(), *OPTIONS, *options]
    # The predefined macros name the compiler's version and every feature that "native" stands for.
    target = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    try:
        with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
            path = Path(folder) / f"{source.stem}.so"

            def build() -> bytes:
                with progress.task("Compiling kernels for this CPU"):
                    _run([*command, *_LIBRARY, *(f"-I{each}" for each in folders), str(source), "-o", str(path)])
                return path.read_bytes()

            inputs: list[str | bytes] = [*OPTIONS, *options, *target, *read_with_headers([source], folders)]
            path.write_bytes(cache.fetch(f"cpu_{source.stem}", inputs, build))
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"compiled code cannot be loaded from the temporary folder (TMPDIR): {error}") from error


def openmp_entry() -> int | None:
    """The address of GOMP_parallel in the OpenMP runtime whose threads PyTorch uses, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if entry is None else ctypes.cast(entry, ctypes.c_void_p).value


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DeviceError(f"{command[0]} does not start: {error.strerror}") from error
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise DeviceError(f"{command[0]} failed: {reason or f'its status is {done.returncode}'}")
    return done.stdout
