"""The facts about a device that the author of a kernel needs."""

import functools
import os
import platform
import re
from pathlib import Path

import torch

from warpsmith import measure
from warpsmith.judge.profile.launches import Sm
from warpsmith.measure import Unit

_VECTOR_FEATURES = re.compile(r"avx\w*|amx\w*|fma|f16c|asimd\w*|sve\w*|bf16|i8mm")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_info().get("model name", platform.machine())


def device_sheet(device: torch.device) -> str:
    """A few lines of text. The first call on a device measures its ceilings, so it should be idle."""
    if device.type == "cuda":
        gpu, sm = torch.cuda.get_device_properties(device), Sm.of(device)
        rows = {
            "Architecture": f"sm_{gpu.major}{gpu.minor}, {sm.number} SMs",
            "Each SM": f"{sm.threads} threads, {sm.registers} registers, {sm.shared_bytes >> 10} KiB of shared memory",
            "L2": f"{gpu.L2_cache_size >> 20} MiB",
        }
        units = [Unit.VECTOR, Unit.MATRIX_BF16]
    else:
        features = (_cpu_info().get("flags") or _cpu_info().get("Features", "")).split()
        rows = {
            "Cores": f"{len(os.sched_getaffinity(0))}, of which PyTorch uses {torch.get_num_threads()}",
            "Vectors": " ".join(filter(_VECTOR_FEATURES.fullmatch, features)),
            "Largest cache": f"{measure.cache_bytes(device) >> 20} MiB",
        }
        units = [Unit.VECTOR]
    rows["Ceiling, memory"] = f"{measure.ceiling(Unit.MEMORY, device) / 1e9:,.0f} GB/s"
    rows |= {f"Ceiling, {unit}": f"{measure.ceiling(unit, device) / 1e9:,.0f} GFLOP/s" for unit in units}
    return "\n".join([hardware_name(device), *(f"  {title:22}{text}" for title, text in rows.items())])


@functools.cache
def _cpu_info() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
