"""The same CUDA C++ to an AMD code object. This needs hiprtc, and no GPU."""

import ctypes
import os
from ctypes import byref
from typing import Any

import torch

from warpsmith import progress
from warpsmith.errors import DeviceError
from warpsmith.jit import cache, hip, signature
from warpsmith.jit.variant import Variant, read_with_headers

# Kernels read one type's memory as another's, as NVRTC lets them.
_OPTIONS = ("-std=c++20", "-O3", "-fno-strict-aliasing")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    hip.compiler().hiprtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def code_object(variant: Variant, arch: str) -> bytes:
    """The machine code for `arch`, from the cache if it is there."""
    texts = read_with_headers([variant.source, signature.HEADER], variant.include_path)
    # Several releases of ROCm report one version of hiprtc.
    inputs: list[str | bytes] = [f"hiprtc {version()} of {torch.version.hip}", *_options(variant, arch), *texts]
    return cache.fetch(f"{variant.name}-{arch}", inputs, lambda: _compile(variant, arch))


def translation_unit(variant: Variant, arch: str) -> tuple[str, list[str]]:
    """The text and the options that the compiler gets."""
    text = "".join(f'#include "{path}"\n' for path in (variant.source.absolute(), signature.HEADER))
    return text, [*_options(variant, arch), *(f"-I{folder}" for folder in variant.include_path)]


def _options(variant: Variant, arch: str) -> list[str]:
    return [*_OPTIONS, f"--offload-arch={arch}", *variant.definitions]


def _compile(variant: Variant, arch: str) -> bytes:
    hiprtc, program = hip.compiler(), ctypes.c_void_p()
    text, options = translation_unit(variant, arch)
    hiprtc.hiprtcCreateProgram(byref(program), os.fsencode(text), f"{variant.name}.hip".encode(), 0, None, None)
    try:
        with progress.task(f"Compiling {variant.name}"):
            words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
            hiprtc.hiprtcCompileProgram(program, len(options), words)
        return _read(program, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
    except DeviceError as error:
        log = _read(program, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
        reason = log.decode(errors="replace").strip("\0\n ") or str(error)
        raise DeviceError(f"hiprtc could not compile {variant} for {arch}:\n{reason}") from error
    finally:
        hiprtc.hiprtcDestroyProgram(byref(program))


def _read(program: ctypes.c_void_p, get_size: Any, get_content: Any) -> bytes:
    size = ctypes.c_size_t()
    get_size(program, byref(size))
    content = ctypes.create_string_buffer(size.value + 1)  # in case the size leaves out a log's last zero
    get_content(program, content)
    return content.raw[: size.value]
