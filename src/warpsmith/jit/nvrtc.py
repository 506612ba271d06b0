"""CUDA C++ to a cubin. This needs NVRTC, and neither a GPU nor a driver."""

import functools
import os
import re
from typing import Any

from warpsmith import progress
from warpsmith.errors import DeviceError
from warpsmith.jit import cache, signature
from warpsmith.jit.variant import Variant, read_with_headers

# A cubin and not PTX, because NVRTC may be newer than the driver. Line numbers cost nothing at run time.
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--generate-line-info")


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def cubin(variant: Variant, arch: str) -> bytes:
    """The machine code for `arch`, from the cache if it is there."""
    options = [*_OPTIONS, f"--gpu-architecture={_known_target(arch)}", *variant.definitions]
    texts = read_with_headers([variant.source, signature.HEADER], variant.include_path)
    inputs: list[str | bytes] = [f"NVRTC {version()}", *options, *texts]
    return cache.fetch(f"{variant.name}-{arch}", inputs, lambda: _compile(variant, arch, options))


def _known_target(arch: str) -> str:
    """A cubin also runs on later chips of its major version, so NVRTC 12.8 can serve sm_121 with code for sm_120."""
    if not (plain := re.fullmatch(r"sm_([0-9]+)", arch)):
        return arch
    wanted, (_, known) = int(plain[1]), _library().nvrtcGetSupportedArchs()
    if usable := [each for each in known if wanted // 10 * 10 <= each <= wanted]:
        return f"sm_{max(usable)}"
    major, minor = version()
    raise DeviceError(
        f"NVRTC {major}.{minor} cannot compile for {arch}; install a PyTorch that is built for this GPU, "
        "or `pip install --upgrade 'cuda-bindings[all]'`"
    )


def _compile(variant: Variant, arch: str, options: list[str]) -> bytes:
    nvrtc = _library()
    options = [
        *options,
        *(f"--include-path={folder}" for folder in variant.include_path),
        f"--pre-include={variant.source.absolute()}",
        f"--pre-include={signature.HEADER}",
    ]
    status, program = nvrtc.nvrtcCreateProgram(b"", variant.name.encode(), 0, [], [])
    if status:
        raise DeviceError(f"NVRTC could not start on {variant}: {status.name}")
    try:
        with progress.task(f"Compiling {variant.name}"):
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
        if status:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.decode(errors="replace").strip("\0\n ") or status.name
            raise DeviceError(f"NVRTC could not compile {variant} for {arch}:\n{reason}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_content: Any) -> bytes:
    status, size = get_size(program)
    if not status:
        content = bytearray(size)
        (status,) = get_content(program, content)
    if status:
        raise DeviceError(f"NVRTC's {get_content.__name__} failed: {status.name}")
    return bytes(content)


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise DeviceError("cuda-bindings is not installed; `pip install cuda-bindings` adds it") from error
    try:
        nvrtc.nvrtcVersion()
    except Exception as error:  # the class of "library not found" differs between releases of the bindings
        raise DeviceError(
            "NVRTC was not found; a CUDA build of PyTorch brings it, and `pip install 'cuda-bindings[all]'` "
            "adds the release that matches the bindings"
        ) from error
    return nvrtc
