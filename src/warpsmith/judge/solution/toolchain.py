"""The compilers and libraries of this machine, and how their commands are run."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from warpsmith.errors import ArgumentError, DeviceError, WarpsmithError
from warpsmith.jit.cpu import find_compiler

# Runs a command in a folder, the only one that it need write to. Gives its exit status and all that it printed.
Runner = Callable[[Sequence[str], Path], tuple[int, str]]


class BuildError(WarpsmithError):
    """A solution does not compile, or needs what this machine lacks. The compiler's own words are in the message."""


def run_command(command: Sequence[str], folder: Path) -> tuple[int, str]:
    """The runner for solutions that are trusted: no sandbox and no limits."""
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    return done.returncode, done.stdout.decode(errors="replace")


def host_compiler() -> str:
    try:
        return find_compiler()
    except DeviceError as error:
        raise BuildError(f"C++ needs a compiler, and {error}; install it, or set CXX") from None


def cuda_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, if it is installed."""
    homes = [home for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable))]
    for place in [*(f"{home}/bin/{name}" for home in homes), name, f"/usr/local/cuda/bin/{name}"]:
        if found := shutil.which(place):
            return str(Path(found).absolute())
    return None


def nvcc() -> str:
    if found := cuda_tool("nvcc"):
        return found
    raise BuildError("CUDA C++ needs nvcc, which is not on the PATH; install the CUDA toolkit, or set CUDA_HOME")


@cache
def version(compiler: str) -> str:
    return run_command([compiler, "--version"], Path("/"))[1]


@cache
def processor() -> str:
    """The CPU's model and features, which are all that -march=native depends on."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        first = lines.read(1 << 14).partition("\n\n")[0]
        return "\n".join(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE))
    return platform.platform()


def gpu_architecture(device: torch.device, given: str | None) -> str:
    """The architecture to compile for.

    From Hopper on it has the suffix `a`, which enables instructions such as wgmma.
    """
    if given is not None:
        if not re.fullmatch(r"sm_[0-9]{2,3}[af]?", given):
            raise ArgumentError(f"architecture is {given!r}; it should be like sm_80 or sm_90a")
        return given
    if not torch.cuda.is_available():
        raise BuildError("there is no GPU to build for; name an architecture, such as sm_90a")
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def cuda_folders(kind: str) -> list[Path]:
    """The "include" or "lib" folders of the toolkit, then of NVIDIA's wheels, which hold cuBLAS and cuDNN."""
    toolkit = _toolkit(nvcc())
    folders = [toolkit / f"{kind}64", toolkit / kind, *sorted(toolkit.glob(f"targets/*/{kind}"))]
    folders += [folder for entry in sys.path if entry for folder in sorted(Path(entry).glob(f"nvidia/*/{kind}"))]
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def cutlass_folders() -> list[Path]:
    """The folders of CUTLASS's C++ headers, or nothing if they are not installed."""
    roots = [Path(os.environ.get("CUTLASS_DIR") or "/usr/local/cutlass")]
    roots += [Path(entry) / "cutlass_library/source" for entry in sys.path if entry]
    root = next((root.absolute() for root in roots if (root / "include/cutlass").is_dir()), None)
    return [root / "include", root / "tools/util/include"] if root else []


def link_flags(flag: str, folders: Sequence[Path]) -> list[str]:
    """Resolve a -l flag to a file, since wheels ship libcudnn.so.9 but not the libcudnn.so that -lcudnn looks for."""
    if flag == "-lcuda":  # the driver is loaded ahead of the solution, so that a machine without one can build
        return []
    if re.fullmatch(r"-l[\w+-]+", flag):
        for folder in folders:
            if library := min(folder.glob(f"lib{flag[2:]}.so*"), default=None):
                return [str(library), f"-Wl,-rpath,{folder}"]
    return [flag]


@cache
def _toolkit(compiler: str) -> Path:
    """The CUDA toolkit's folder, as nvcc reports it. The nvcc on the PATH is often a script or a link."""
    _, plan = run_command([compiler, "--dryrun", "-E", "-x", "cu", os.devnull], Path("/"))
    top = re.search(r"^#\$ _HERE_=(.+)$", plan, re.MULTILINE)
    return (Path(top[1].strip()) if top else Path(compiler).resolve().parent).parent
