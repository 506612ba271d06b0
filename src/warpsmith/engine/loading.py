"""From the name of a model to an engine."""

import os

import torch

from warpsmith import jit
from warpsmith.checkpoint import Checkpoint, open_checkpoint
from warpsmith.engine import capacity
from warpsmith.engine.engine import Engine
from warpsmith.engine.request import check_count
from warpsmith.engine.runner import BUCKETS, Runner
from warpsmith.engine.scheduler import Scheduler
from warpsmith.model import choose_dtype, load_decoder, page_bytes, weight_bytes

# The tokens of one prefill step. Each step reads the weights once, and its activations grow with it.
_CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}

# Set aside for those activations, and on a GPU for the graphs' scratch and the libraries' workspaces.
_WORKING_BYTES = {"cuda": 1_250_000_000, "cpu": 300_000_000}


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    random_weights: bool = False,
) -> Engine:
    """Load a hub id or a folder, on the GPU if there is one.

    `context` is the most tokens in one sequence and `cache_tokens` in all of them together; both default to
    what fits. A model that cannot fit raises CapacityError before any weight is read. `random_weights`
    needs only the config, and is for benchmarks.
    """
    device = jit.resolve_device(device)
    context, cache_tokens = check_count("context", context), check_count("cache_tokens", cache_tokens)
    return assemble(open_checkpoint(model, random_weights=random_weights), device, context, cache_tokens)


def assemble(
    checkpoint: Checkpoint, device: torch.device, context: int | None, cache_tokens: int | None
) -> Engine:
    """`load`, for a caller that has opened the checkpoint and checked the arguments."""
    spec = checkpoint.spec
    dtype = choose_dtype(spec, device)
    context, pages = capacity.plan(
        context,
        cache_tokens,
        longest=spec.context,
        weights=weight_bytes(spec, dtype),
        working=_WORKING_BYTES[device.type],
        page=page_bytes(spec, dtype),
        free=capacity.free_bytes(device),
    )
    decoder = load_decoder(checkpoint, device, dtype, context=context)
    scheduler = Scheduler(pages, BUCKETS[-1], _CHUNK_TOKENS[device.type])
    return Engine(checkpoint, Runner(decoder, context, pages), scheduler, context)
