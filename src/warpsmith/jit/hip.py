"""HIP's runtime and its compiler, through ctypes, from the libraries that a ROCm PyTorch has loaded.

A second copy of the runtime would know nothing of PyTorch's streams, so none is ever searched for by name.
"""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from warpsmith.errors import DeviceError

# The parameters of each function, as hip_runtime_api.h and hiprtc.h declare them. All return a status.
_INT, _HANDLE, _SIZE, _TEXTS = POINTER(c_int), POINTER(c_void_p), POINTER(c_size_t), POINTER(c_char_p)
_RUNTIME: dict[str, list[Any]] = {
    "hipGetDevice": [_INT],
    "hipSetDevice": [c_int],
    "hipThreadExchangeStreamCaptureMode": [_INT],
    "hipModuleLoadData": [_HANDLE, c_void_p],
    "hipModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "hipFuncGetAttribute": [_INT, c_int, c_void_p],
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": [_INT, c_void_p, c_int, c_size_t],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
_COMPILER: dict[str, list[Any]] = {
    "hiprtcVersion": [_INT, _INT],
    "hiprtcCreateProgram": [_HANDLE, c_char_p, c_char_p, c_int, _TEXTS, _TEXTS],
    "hiprtcCompileProgram": [c_void_p, c_int, _TEXTS],
    "hiprtcGetProgramLogSize": [c_void_p, _SIZE],
    "hiprtcGetProgramLog": [c_void_p, c_char_p],
    "hiprtcGetCodeSize": [c_void_p, _SIZE],
    "hiprtcGetCode": [c_void_p, c_char_p],
    "hiprtcDestroyProgram": [_HANDLE],
}


class Library:
    """Its functions are attributes, and raise `DeviceError` where they would return a failure."""

    def __init__(self, path: Path, prefix: str, functions: dict[str, list[Any]]) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
            self._explain = getattr(self._library, f"{prefix}GetErrorString")
            self._explain.argtypes, self._explain.restype = [c_int], c_char_p
            for name, parameters in functions.items():
                function = getattr(self._library, name)
                function.argtypes, function.errcheck = parameters, self._check
        except (OSError, AttributeError) as error:
            raise DeviceError(f"{path.name} cannot be used: {error}; install a PyTorch for ROCm 6 or newer") from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def _check(self, status: int, function: Any, _: object) -> int:
        if status:
            reason = (self._explain(status) or b"unknown error").decode()
            raise DeviceError(f"{function.__name__} failed: {reason} ({status})")
        return status


@functools.cache
def runtime() -> Library:
    return Library(_runtime_path(), "hip", _RUNTIME)


@functools.cache
def compiler() -> Library:
    """PyTorch may load it only when it first compiles something itself. It ships beside the runtime."""
    folder = _runtime_path().parent
    path = _loaded("libhiprtc.so") or min(folder.glob("libhiprtc.so*"), default=None)
    if path is None:
        raise DeviceError(f"libhiprtc.so is not in {folder}, with HIP's runtime; install the whole of ROCm's PyTorch")
    return Library(path, "hiprtc", _COMPILER)


def _runtime_path() -> Path:
    if path := _loaded("libamdhip64.so"):
        return path
    raise DeviceError("PyTorch has not loaded libamdhip64.so; an AMD GPU needs Linux and a ROCm build of PyTorch")


def _loaded(name: str) -> Path | None:
    maps = Path("/proc/self/maps")
    files = (Path(line.split(maxsplit=5)[-1]) for line in maps.read_text().splitlines()) if maps.exists() else ()
    return next((file for file in files if file.name.startswith(name) and file.exists()), None)
