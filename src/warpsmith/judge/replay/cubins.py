"""The machine code of the kernels that this process loads. The driver does not give it back, but CUPTI sees it pass."""

import ctypes

import torch

from warpsmith.errors import DeviceError

# From cupti_callbacks.h and cupti_driver_cbid.h.
_DRIVER_API, _RESOURCE = 1, 3
_MODULE_LOADED, _MODULE_LOAD_CALLS, _API_EXIT = 6, (18, 19, 20, 21), 1

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)


class _Module(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint32), ("size", ctypes.c_size_t), ("cubin", ctypes.c_void_p))


class _Resource(ctypes.Structure):
    _fields_ = (("context", ctypes.c_void_p), ("stream", ctypes.c_void_p), ("module", ctypes.POINTER(_Module)))


class _ApiCall(ctypes.Structure):
    # The first parameter of each of `_MODULE_LOAD_CALLS` points to the handle that it returns.
    _fields_ = (
        ("site", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))),
    )


class LoadedCubins:
    """Keeps every cubin that is loaded from now on. It must live as long as the process."""

    def __init__(self) -> None:
        self._cubins: list[bytes] = []
        self._by_module: dict[int, int] = {}  # how many cubins had been seen when each module began to load
        self._entered = 0
        self._callback = _Callback(self._note)
        cupti = ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")  # PyTorch has loaded it
        subscriber = ctypes.c_void_p()
        status = cupti.cuptiSubscribe(ctypes.byref(subscriber), self._callback, None)
        for domain, event in [(_RESOURCE, _MODULE_LOADED), *((_DRIVER_API, call) for call in _MODULE_LOAD_CALLS)]:
            status = status or cupti.cuptiEnableCallback(1, subscriber, domain, event)
        if status:
            raise DeviceError(f"CUPTI does not start: error {status}")

    def find(self, name: bytes, module: int) -> bytes:
        """The cubin of a kernel. Its module tells apart those of one name, such as Triton's for each config."""
        for cubin in [*self._cubins[self._by_module.get(module, len(self._cubins)) :], *reversed(self._cubins)]:
            if b".text." + name + b"\0" in cubin:
                return cubin
        raise DeviceError(f"no cubin was seen for the kernel {name.decode()}")

    def _note(self, user: int | None, domain: int, event: int, data: int) -> None:
        if domain == _RESOURCE:
            module = _Resource.from_address(data).module.contents
            self._cubins.append(ctypes.string_at(module.cubin, module.size))
        elif (call := _ApiCall.from_address(data)).site == _API_EXIT:
            self._by_module[call.parameters[0][0]] = self._entered
        else:
            self._entered = len(self._cubins)
