"""Work out what fits, before anything is loaded."""

from typing import NamedTuple

import psutil
import torch

from warpsmith.engine.pages import pages_for
from warpsmith.engine.runner import BUCKETS
from warpsmith.errors import ArgumentError, CapacityError, shown
from warpsmith.ops.attention import PAGE_TOKENS

# Of the memory that is left, the share that a cache of no stated size takes.
_CACHE_SHARE = 0.9

# Of the memory beyond a cache of the stated size, the share that recurrent states take. Each is tens of megabytes.
_STATE_SHARE = 0.25
MIN_SLOTS = 4  # an answer, and the snapshots that the next turn of its chat may start from
_SNAPSHOTS = 32  # the most slots beyond those of a full batch


class Capacity(NamedTuple):
    context: int
    pages: int


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def plan(
    context: int | None,
    cache_tokens: int | None,
    *,
    longest: int,
    weights: int,
    working: int,
    page: int,
    free: int,
) -> Capacity:
    """Fill in what the caller left out. `longest` is the model's own context; the last four are bytes."""
    if context is not None and context > longest:
        raise ArgumentError(f"context is {shown(context)}; it should be at most the model's own, {longest}")
    if context is not None and cache_tokens is not None and cache_tokens < context:
        raise ArgumentError(f"cache_tokens is {cache_tokens}; it should be at least the context, {context}")

    room = free - weights - working
    pages = pages_for(cache_tokens or context or 1)
    if room < page:
        raise CapacityError(
            f"the model needs {gigabytes(weights)} for its weights and {gigabytes(working)} to work "
            f"in, and {gigabytes(free)} is free"
        )
    if room < pages * page:
        name, tokens = ("cache_tokens", cache_tokens) if cache_tokens else ("context", context)
        raise CapacityError(
            f"{name} is {tokens}, which takes {gigabytes(pages * page)}; beside the weights there is "
            f"{gigabytes(room)}, so it should be at most {room // page * PAGE_TOKENS}"
        )
    if cache_tokens is None:
        useful = BUCKETS[-1] * pages_for(context or longest)
        pages = max(pages, min(int(room * _CACHE_SHARE) // page, useful))
    return Capacity(context or min(longest, cache_tokens or pages * PAGE_TOKENS), pages)


def state_slots(context: int | None, cache_tokens: int | None, *, state: int, page: int, room: int) -> int:
    """How many recurrent states to hold. The last three are bytes: of one, of a page, and beside weights and work."""
    if not state:
        return 0
    spare = room - pages_for(cache_tokens or context or 1) * page
    max_running = min(BUCKETS[-1], pages_for(cache_tokens)) if cache_tokens else BUCKETS[-1]
    return max(MIN_SLOTS, min(int(spare * _STATE_SHARE) // state, max_running + _SNAPSHOTS))


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"
