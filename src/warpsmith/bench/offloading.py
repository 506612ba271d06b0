"""What a model that does not fit pays for its offloaded experts, beside what the link alone would ask."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from warpsmith import measure
from warpsmith.bench.decode_peers import Generate, Prompts
from warpsmith.chat import Engine
from warpsmith.offload import ExpertPool

_LINK_BYTES = 64 << 20  # a millisecond or more of copying


class Tally:
    """A `Generate` that notes the reads of the very runs that are timed."""

    def __init__(self, generate: Generate, pools: Sequence[ExpertPool]) -> None:
        self._generate, self._pools = generate, pools
        self._runs: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def __call__(self, prompts: Prompts, count: int) -> None:
        before = self._totals()
        self._generate(prompts, count)
        self._runs[count].append(self._totals() - before)

    def misses(self, long: int, short: int) -> tuple[float, float]:
        """The share of reads that went to the host, and their bytes a step. Each count's first run is not timed."""
        hits, misses, size = np.mean(self._runs[long][1:], 0) - np.mean(self._runs[short][1:], 0)
        return float(misses / (hits + misses)), float(size / (long - short))

    def _totals(self) -> np.ndarray:
        totals = np.zeros(3)
        for pool in self._pools:
            hits, misses = pool.reads.sum(0).tolist()
            totals += hits, misses, misses * pool.blob_bytes
        return totals


@contextmanager
def without_misses(engine: Engine) -> Iterator[None]:
    """Inside, a resident expert stands in for each offloaded one. The answers are wrong, and take the resident time."""
    runner = engine.core.runner
    swapper, runner.swapper = runner.swapper, None
    saved = [(tensor, tensor.clone()) for pool in runner.decoder.pools for tensor in (pool.offsets, pool.reads)]
    try:
        for pool in runner.decoder.pools:
            offloaded = torch.from_numpy(np.flatnonzero(pool.offloaded())).to(pool.offsets.device)
            pool.offsets[offloaded] = offloaded % len(pool.on_device) * pool.blob_bytes
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)
        runner.swapper = swapper
        engine.core.reset_cache()


def link_bandwidth(device: torch.device) -> float:
    """Bytes a second, of a copy from pinned host memory."""
    source = torch.ones(_LINK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    copy = functools.partial(torch.empty_like(source, device=device).copy_, source)
    return _LINK_BYTES / measure.compare({"copy": [copy]}, device, capture=False)["copy"].median
