"""A GPU as ops see it: a few facts, and kernels on demand."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.jit.kernel import Kernel
from warpsmith.jit.variant import Constant, Variant

PORTABLE_SWITCH = "WARPSMITH_PORTABLE"  # at 1, any GPU takes the path of an AMD one, to test and time it
PORTABLE_SHARED_BYTES = 64 * 1024


@dataclass(eq=False)
class Gpu(ABC):
    """There is one for each device, so it compares and hashes by identity."""

    name: str
    arch: str  # the compiler's name for it, such as "sm_90a"
    multiprocessors: int
    shared_bytes: int  # the most that a block may have, static and dynamic together
    l2_bytes: int
    dependent_launch: bool
    matrix_units: bool = True  # whether `mma` is an instruction; if not, ops take the portable path
    _kernels: dict[Variant, Kernel] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if os.environ.get(PORTABLE_SWITCH) == "1":
            self.matrix_units = self.dependent_launch = False
            self.shared_bytes = min(self.shared_bytes, PORTABLE_SHARED_BYTES)

    def kernel(self, source: Path, /, **constants: Constant) -> Kernel:
        """The kernel in `source`, with each constant defined as a macro. It is compiled at first use."""
        variant = Variant.of(source, constants if self.matrix_units else {**constants, "WS_PORTABLE": True})
        return self._kernels.get(variant) or self._kernels.setdefault(variant, self._load(variant))

    @abstractmethod
    def _load(self, variant: Variant) -> Kernel: ...
