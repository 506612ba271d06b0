"""compute-sanitizer's memcheck: its command line, and what its log proves."""

import re
from pathlib import Path

from warpsmith.errors import DeviceError
from warpsmith.judge.profile.program import DONE, Program
from warpsmith.judge.solution.toolchain import cuda_tool

_FAULT = re.compile(
    r"^=+ (Invalid __\w+__ .*|Invalid shared .*|Misaligned .*|Out-of-range .*|Illegal instruction.*|Stack overflow.*)"
    r"(?:\n=+ +(at .*))?",
    re.MULTILINE,
)


def command(folder: Path) -> list[str]:
    if not (tool := cuda_tool("compute-sanitizer")):
        raise DeviceError("it is not installed")
    # Without PyTorch's cache, each tensor is an allocation of its own, whose bounds the tool knows. It would count
    # cuda-bindings' look-ups of driver functions as API errors.
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--padding", "128", "--show-backtrace", "no"]
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, *options, "--print-limit", "4", *Program.command(folder)]


def fault_in(log: str) -> str | None:
    """The first fault, or None if there was none. Raises `DeviceError` if the log proves neither."""
    if found := _FAULT.search(log):
        return " ".join(filter(None, found.groups()))
    if DONE in log and "ERROR SUMMARY: 0 errors" in log:
        return None
    raise DeviceError(log.strip()[-400:] or "it printed nothing")
