"""What is known about each launch of one call. It crosses from the sandbox as JSON."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import BaseModel, Field

WARP = 32
_REGISTERS, _MAX_BLOCKS = 1 << 16, 32  # of an SM; some consumer GPUs take only 16 or 24 blocks
_REGISTER_UNIT, _RESERVED_SHARED_BYTES = 256, 1024  # a warp's registers come in these units; each block has that

_Size = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Sass(BaseModel):
    """Static counts of a kernel's instructions."""

    registers: int = 0
    instructions: int = 0
    kinds: dict[str, int] = {}  # see `sass.KINDS`


class Counters(BaseModel):
    """Nsight Compute's measurements."""

    throughputs: dict[str, _Amount] = {}  # percent of the peak, by unit
    occupancy: _Amount | None = None  # achieved, in percent
    bank_conflicts: _Amount = 0.0  # the fraction of shared memory's wavefronts
    stalls: dict[str, _Amount] = {}  # stalled warps for each instruction that issues, by reason


class Launch(BaseModel):
    """A kernel, a copy or a fill on a GPU. On the CPU, all the calls of one PyTorch operator."""

    name: str
    seconds: _Amount
    blocks: _Size = 0  # zero if it is no GPU kernel
    threads: _Size = 0
    registers: _Size = 0
    shared_bytes: _Size = 0
    sass: Sass | None = None
    counters: Counters | None = None


class Trace(BaseModel):
    launches: list[Launch] = []
    notes: list[str] = []  # what could not be measured, and why


class Sm(NamedTuple):
    """The resources of each of a GPU's SMs, and their number."""

    number: int
    threads: int
    registers: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Sm":
        gpu = torch.cuda.get_device_properties(device)
        threads, shared_bytes = gpu.max_threads_per_multi_processor, gpu.shared_memory_per_multiprocessor
        return cls(gpu.multi_processor_count, threads, _REGISTERS, shared_bytes)

    def occupancy(self, launch: Launch) -> tuple[float, str]:
        """The fraction of an SM's warps that a kernel can keep resident, and the resource that limits it."""
        warps = max(1, math.ceil(launch.threads / WARP))
        warp_registers = _REGISTER_UNIT * max(1, math.ceil(launch.registers * WARP / _REGISTER_UNIT))
        blocks = {
            "threads": self.threads // WARP // warps,
            "blocks": _MAX_BLOCKS,
            "registers": self.registers // warp_registers // warps,
            "shared memory": self.shared_bytes // (launch.shared_bytes + _RESERVED_SHARED_BYTES),
        }
        limit = min(blocks, key=blocks.__getitem__)
        return blocks[limit] * warps * WARP / self.threads, limit
