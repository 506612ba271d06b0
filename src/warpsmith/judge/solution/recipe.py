"""The files and commands that turn a C++ or CUDA solution into one shared library."""

import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith.judge.solution import toolchain
from warpsmith.judge.solution.native import PREPARE, RUN
from warpsmith.judge.solution.reading import without_comments
from warpsmith.judge.solution.schema import CUDA_LANGUAGES, PLAIN_BINDING, UNIT_SUFFIXES, Solution
from warpsmith.judge.solution.toolchain import BuildError

LIBRARY = "warpsmith_solution.so"
EXTENSION_NAME = "warpsmith_solution"

_HEADERS = Path(__file__).with_name("include")
_TORCH = Path(torch.__file__).parent
# PyTorch's extension builder passes these, so kernels written for it rely on them.
_TORCH_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
)
_OPENMP = ("-fopenmp",) if sys.platform == "linux" else ()
_ARCHITECTURE_FLAGS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")
_MODULE_DEFINITION = re.compile(r"^[ \t]*PYBIND11_MODULE\s*\(\s*(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    files: dict[str, str]
    compiles: list[list[str]]  # independent of each other
    link: list[str]
    environment: list[str]  # what else the library depends on


def uses_cuda(solution: Solution) -> bool:
    in_cuda = any(language in CUDA_LANGUAGES for language in solution.spec.languages)
    return in_cuda or any(path.endswith(".cu") for path in solution.files)


def extension_name(solution: Solution) -> str | None:
    """The name of the Python module that a PyTorch extension defines, if it defines one."""
    for content in solution.files.values():
        if found := _MODULE_DEFINITION.search(content):
            return found[1].replace("TORCH_EXTENSION_NAME", EXTENSION_NAME)
    return None


def recipe_for(solution: Solution, architecture: str | None, constants: bool = False) -> Recipe:
    """The recipe that builds a solution. `architecture` is None if it has no CUDA.

    If the problem has `constants`, the solution's `prepare` is exported too.
    """
    plain, cuda, options = solution.spec.binding == PLAIN_BINDING, architecture is not None, solution.options
    files, units = _with_entry(solution, plain, cuda, constants)
    host = toolchain.host_compiler()
    environment = [toolchain.version(host)]
    common, libraries = ["-O3", "-I."], list(options.ld_flags)
    host_flags = ["-fPIC", *_OPENMP]
    nvcc_flags = ["-ccbin", host, "-Xcompiler", "-fPIC", "--expt-relaxed-constexpr", "--resource-usage"]
    include_folders, library_folders = [], []

    if plain:
        check = "-std=c++20"
    else:
        check = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
        common += [f"-DTORCH_EXTENSION_NAME={EXTENSION_NAME}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        nvcc_flags += _TORCH_NVCC_FLAGS
        include_folders += [_TORCH / "include", _TORCH / "include/torch/csrc/api/include"]
        include_folders += [Path(sysconfig.get_path("include"))]
        library_folders += [_TORCH / "lib"]
        libraries += ["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
        libraries += ["-lc10_cuda", "-ltorch_cuda"] if cuda and torch.version.cuda else []
        environment += [torch.__version__, torch.version.git_version, sys.version]

    if cuda:
        common += ["-DWARPSMITH_CUDA"]
        cutlass = toolchain.cutlass_folders()
        if "cutlass" in solution.spec.languages and not cutlass:
            raise BuildError("the solution needs CUTLASS's C++ headers; set CUTLASS_DIR to a copy of them")
        include_folders += [*cutlass, *toolchain.cuda_folders("include")]
        library_folders += toolchain.cuda_folders("lib")
        wanted = (*solution.spec.languages, *solution.spec.dependencies)
        libraries += ["-lcudart", *(f"-l{name}" for name in ("cublas", "cudnn") if name in wanted)]
        if not any(flag.startswith(_ARCHITECTURE_FLAGS) for flag in options.cuda_cflags):
            nvcc_flags += [f"-gencode=arch={str(architecture).replace('sm', 'compute')},code={architecture}"]
        environment += [toolchain.version(toolchain.nvcc())]
        environment += [path.read_text() for folder in cutlass for path in folder.glob("cutlass/version.h")]
    else:
        host_flags += ["-march=native", "-fno-math-errno"]

    # Naming /usr/include, where Debian keeps the toolkit, would move it ahead of the C++ library's own headers.
    common += [
        part for folder in include_folders if folder != Path("/usr/include") for part in ("-isystem", str(folder))
    ]
    objects = [f"warpsmith_{index}.o" for index in range(len(units))]
    compiles = []
    for unit, output in zip(units, objects, strict=True):
        if unit.endswith(".cu"):
            command = [toolchain.nvcc(), *common, *nvcc_flags, *_standard(check, options.cuda_cflags)]
        else:
            command = [host, *common, *host_flags, *_standard(check, options.cflags)]
        compiles.append([*command, "-c", f"./{unit}", "-o", output])
    if any("=native" in flag for command in compiles for flag in command):
        environment.append(toolchain.processor())
    link = [host, "-shared", *_OPENMP, *objects, *(f"-L{folder}" for folder in library_folders), "-o", LIBRARY]
    link += [part for flag in libraries for part in toolchain.link_flags(flag, library_folders)]
    return Recipe(files, compiles, link, environment)


def _standard(oldest: str, flags: tuple[str, ...]) -> list[str]:
    """The solution's flags, and a C++ standard no older than the headers need."""
    checks = [flag for flag in flags if re.fullmatch(r"--?std=(c|gnu)\+\+\w\w", flag)]
    newest = max([*checks, oldest], key=lambda flag: flag[-2:])
    return [newest, *(flag for flag in flags if flag not in checks)]


def _with_entry(solution: Solution, plain: bool, cuda: bool, constants: bool) -> tuple[dict[str, str], list[str]]:
    """Returns all files, and those to compile. A generated entry file, if one is needed, includes the solution's."""
    files, entry, function = solution.files, solution.entry_file, solution.entry_function
    units = [path for path in files if path.endswith(UNIT_SUFFIXES)]
    prepares = constants and re.search(r"\bvoid\s+prepare\s*\(", without_comments(files[entry]))
    if plain:
        files |= {header.name: header.read_text(encoding="utf-8") for header in sorted(_HEADERS.glob("*.h"))}
        export = f'#include "warpsmith_entry.h"\nWARPSMITH_EXPORT({RUN}, {function})\n'
        export += f"WARPSMITH_EXPORT({PREPARE}, prepare)\n" if prepares else ""
    elif extension_name(solution) is None:
        functions = "".join(f'module.def("{name}", &{name}); ' for name in [function, "prepare"][: 1 + bool(prepares)])
        definition = f"PYBIND11_MODULE({EXTENSION_NAME}, module) {{ {functions}}}"
        export = f"#include <torch/extension.h>\n{definition}\n"
    else:
        return files, units
    by_nvcc = cuda and entry.endswith((".cu", ".cuh"))
    wrapper = "warpsmith_entry.cu" if by_nvcc else "warpsmith_entry.cpp"
    files[wrapper] = f'#include "{entry}"\n{export}'
    return files, [wrapper, *(unit for unit in units if unit != entry)]
