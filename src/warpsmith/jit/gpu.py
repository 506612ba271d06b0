"""A GPU as ops see it: a few facts, and kernels on demand."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.jit.kernel import Kernel
from warpsmith.jit.variant import Constant, Variant


@dataclass(eq=False)
class Gpu(ABC):
    """There is one for each device, so it compares and hashes by identity."""

    name: str
    arch: str  # the compiler's name for it, such as "sm_90a"
    multiprocessors: int
    shared_bytes: int  # the most that a block may have, static and dynamic together
    l2_bytes: int
    dependent_launch: bool
    _kernels: dict[Variant, Kernel] = field(default_factory=dict, init=False, repr=False)

    def kernel(self, source: Path, /, **constants: Constant) -> Kernel:
        """The kernel in `source`, with each constant defined as a macro. It is compiled at first use."""
        variant = Variant.of(source, constants)
        return self._kernels.get(variant) or self._kernels.setdefault(variant, self._load(variant))

    @abstractmethod
    def _load(self, variant: Variant) -> Kernel: ...
