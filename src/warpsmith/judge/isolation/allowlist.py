"""The environment variables, folders and devices that a sandboxed job may use."""

import os
import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path

# Variables are listed in full, because the names of secrets may also start with CUDA_ or TORCH_.
_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "LANG", "LC_ALL", "CC", "CXX", "MAX_JOBS"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_TF32_OVERRIDE", "CUTLASS_DIR"),
    *("TORCH_CUDA_ARCH_LIST", "CUTE_DSL_ARCH", "TRITON_INTERPRET", "TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH"),
    *("WARPSMITH_PORTABLE", "WARPSMITH_RTX4090"),
)

# Freed memory stays with the process, as it does in PyTorch's GPU allocator, so that page faults are not timed.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

# By default, OpenMP's idle threads spin for milliseconds. On a busy machine that spin would dominate every call.
_SPINNING = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}

_TOOLKITS = ("CUDA_HOME", "CUDA_PATH", "CUTLASS_DIR")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys", "/nix/store", "/opt/nvidia")
_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d"),
    *("group", "localtime", "mime.types", "nsswitch.conf", "os-release", "passwd"),
)


def environment() -> dict[str, str]:
    """The fork server's whole environment. A job can find no other variable in its memory."""
    package = Path(__file__).parents[3]  # the folder that holds warpsmith
    modules = [] if str(package) in site.getsitepackages() else [package]
    modules += [Path(entry).absolute() for entry in _listed("PYTHONPATH")]
    kept = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    programs = [str(Path(sys.executable).parent), *(_listed("PATH") or [os.defpath])]  # ninja may be beside Python
    paths = {"PYTHONPATH": os.pathsep.join(map(str, modules)), "PATH": os.pathsep.join(programs)}
    return kept | paths | _ALLOCATOR | _SPINNING


def readable() -> list[Path]:
    present = {path for path in _software() if os.access(path, os.R_OK)}
    return sorted(path for path in present if present.isdisjoint(path.parents))


def gpu_devices() -> list[Path]:
    return [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]


def _software() -> Iterator[Path]:
    """Yields the folders of the system, Python and the compilers, but never a whole home folder, which holds keys."""
    yield from map(Path, (*_SYSTEM, *(f"/etc/{name}" for name in _ETC)))
    folders = [sys.prefix, sys.base_prefix, *sys.path]
    folders += [entry for name in ("PATH", "LD_LIBRARY_PATH", *_TOOLKITS) for entry in _listed(name)]
    # A program in a conda environment, say, finds its libraries beside its folder.
    folders += [str(folder.with_name("lib")) for folder in map(Path, _listed("PATH")) if folder.name == "bin"]
    compilers = filter(None, map(shutil.which, ("nvcc", os.environ.get("CXX", "g++"))))
    folders += [str(Path(compiler).resolve().parents[1]) for compiler in compilers]
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is no home)
    for folder in filter(Path.is_absolute, map(Path, folders)):
        yield from (path for path in (folder, folder.resolve()) if not home.is_relative_to(path))


def _listed(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
