"""Tile choices that were measured to beat a kernel's rule. They ship in `tuning.json`."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpsmith.errors import FileError
from warpsmith.jit.gpu import Gpu

TABLE = Path(__file__).with_name("tuning.json")
VERSION = 1


def tuned(gpu: Gpu, kernel: str, case: str) -> Mapping[str, Any]:
    """What to change in the rule's tiles, if anything. A case names a format, a shape and a token bucket."""
    choices: Mapping[str, Any] = _table().get(chip(gpu), {}).get(kernel, {}).get(case, {})
    return choices if gpu.matrix_units else {}


def chip(gpu: Gpu) -> str:
    """Cards that differ only in their memory, as the H100 and H200 do, share their tiles."""
    return f"{gpu.arch}, {gpu.multiprocessors} multiprocessors"


@functools.cache
def _table() -> Any:
    table = json.loads(TABLE.read_bytes())
    if table.get("version") != VERSION:
        raise FileError(f"{TABLE} has version {table.get('version')}; it should have {VERSION}")
    return table["chips"]
