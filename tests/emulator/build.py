"""Builds the runtime and each kernel with g++, through the package's own cache."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from warpsmith.errors import DeviceError
from warpsmith.jit import cache
from warpsmith.jit.variant import read_with_headers

HERE = Path(__file__).parent

COMMON = [
    *("-std=c++20", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions"),
    "-fno-strict-aliasing",
    "-fno-omit-frame-pointer",  # lets the runtime name the line of a warp operation
]
RUNTIME = ["-O2", "-Wall", "-Wno-frame-address", "-fcf-protection=none"]
KERNEL = [
    *("-O1", "-g1", "-fwrapv", "-fno-math-errno", "-Werror=return-type"),
    *("-fno-plt", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
    "-nostdinc",  # NVRTC has no system headers either
    "-nostdlib",  # the runtime defines the sanitizers' hooks, in place of their libraries
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
]


def runtime_binary(*options):
    return compiled("runtime", [HERE / "runtime.cpp", HERE / "asynchronous.cpp"], [*RUNTIME, *options], [])


def kernel_binary(variant):
    sources = [variant.source.absolute(), HERE / "entry.cpp"]
    return compiled(variant, sources, [*KERNEL, *variant.definitions], [*variant.include_path, HERE])


def compiled(label, sources, options, include_path):
    """One library from `sources`, which are read in order as a single file."""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "library.so"
            command = ["g++", *COMMON, *options, *(f"-I{path}" for path in include_path)]
            command += [*(f"-include{source}" for source in sources[:-1]), sources[-1], "-o", output]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise DeviceError(f"g++ could not compile {label}:\n{result.stderr}")
            return output.read_bytes()

    inputs = [compiler_identity(), *COMMON, *options, *read_with_headers(sources, include_path)]
    return cache.fetch(f"{sources[0].stem}-host", inputs, build)


@functools.cache
def compiler_identity():
    if not shutil.which("g++"):
        raise DeviceError("without a GPU, the kernel tests need g++ 11 or newer")
    return subprocess.run(["g++", "-v"], capture_output=True, check=True).stderr


@contextmanager
def as_file(binary):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        yield file.name


def load(binary, mode=ctypes.RTLD_LOCAL):
    with as_file(binary) as path:
        return ctypes.CDLL(path, mode)


def source_lines(binary, offset):
    """Where the instruction at `offset` was written, and each call that inlined it; innermost first."""
    with as_file(binary) as path:
        result = subprocess.run(["addr2line", "-i", "-e", path, hex(offset)], capture_output=True, text=True)
    return [line.partition(" (")[0] for line in result.stdout.splitlines()]
