"""A GPU as ops see it: a few facts, and kernels on demand."""

import functools
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from warpsmith.errors import DeviceError
from warpsmith.jit.kernel import Kernel
from warpsmith.jit.signature import Fields
from warpsmith.jit.tensor_map import TensorMapDesc
from warpsmith.jit.variant import Constant, Variant

PORTABLE_SHARED_BYTES = 64 * 1024  # what a block of an AMD GPU has
RTX_4090_SHARED_BYTES = 99 * 1024

SELF_CHECK_SWITCH = "WARPSMITH_SELF_CHECK"  # at 1, no GPU counts as verified
VERIFIED = {("sm_90a", 132, "NVRTC 13.0")}  # the chips and compilers that have run the tests: the H100 and H200


@dataclass(eq=False)
class Gpu(ABC):
    """There is one for each device, so it compares and hashes by identity."""

    name: str
    arch: str  # the compiler's name for it, such as "sm_90a"
    num_sms: int
    shared_bytes: int  # the most that a block may have, static and dynamic together
    l2_bytes: int
    has_pdl: bool
    has_tensor_cores: bool = True  # whether `mma` is an instruction; if not, ops take the portable path
    hopper: bool = False  # whether it has TMA and wgmma
    restricted: bool = False  # whether a switch makes it act as a lesser card
    has_cublas: bool = True  # whether PyTorch's GEMMs can run on it
    _kernels: dict[Variant, Kernel] = field(default_factory=dict, init=False, repr=False)

    @property
    def compiler(self) -> str:
        """The name and version of what compiles its kernels."""
        raise DeviceError(f"{self.name} has no compiler")

    @functools.cached_property
    def verified(self) -> bool:
        """Whether its kernels are trusted. If not, each must pass the self-check before its first use."""
        return os.environ.get(SELF_CHECK_SWITCH) != "1" and (self.arch, self.num_sms, self.compiler) in VERIFIED

    def restrict(self, shared_bytes: int, tensor_cores: bool) -> None:
        """Makes it act as a lesser card, with no PDL, TMA or wgmma. No op may have used it yet."""
        self.restricted = True
        self.has_pdl = self.hopper = False
        self.has_tensor_cores &= tensor_cores
        self.shared_bytes = min(self.shared_bytes, shared_bytes)

    def kernel(self, source: Path, /, **constants: Constant) -> Kernel:
        """The kernel in `source`, with each constant defined as a macro. It is compiled at first use."""
        if self.restricted or not self.has_tensor_cores:
            constants["WS_RESTRICTED" if self.has_tensor_cores else "WS_PORTABLE"] = True
        variant = Variant.of(source, constants)
        return self._kernels.get(variant) or self._kernels.setdefault(variant, self._load(variant))

    def address_of(self, tensor: Tensor) -> int:
        """Where kernels find a tensor. For pinned host memory, that may not be the host's address, as under WSL2."""
        return tensor.data_ptr()

    def tensor_map(self, tensor: Tensor, *lines: int) -> Fields:
        """A kernel's `TensorMap`. A box has so many `lines` in each outer dimension, and 128 bytes of the last."""
        return _tensor_map(self, TensorMapDesc.of(tensor, lines))

    def _encode(self, boxes: TensorMapDesc) -> tuple[int, ...]:
        raise DeviceError(f"{self.name} has no TMA")

    @abstractmethod
    def _load(self, variant: Variant) -> Kernel: ...


@functools.lru_cache(maxsize=4096)  # a map describes addresses, whatever lies there now
def _tensor_map(gpu: Gpu, boxes: TensorMapDesc) -> Fields:
    fields = Fields(gpu._encode(boxes))
    fields.extents = [boxes.extent]
    return fields
