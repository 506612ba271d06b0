"""How the engine batches its work on a device."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from warpsmith import jit

MAX_SEQUENCES = 128

# A padding row reads experts like any other row, so small batches have a bucket for every size.
DECODE_BUCKETS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, MAX_SEQUENCES)
# Past the last of these, the GPU takes as long to run a pass as the host takes to launch it.
PREFILL_BUCKETS = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_SHORT_PREFILL_BUCKETS = tuple(size for size in PREFILL_BUCKETS if size <= 64)


@dataclass(frozen=True)
class EngineConfig:
    """The defaults suit the CPU. Work is padded to a bucket, and on a GPU each bucket has a CUDA graph."""

    token_budget: int = 512  # of one step, which reads the weights once
    streaming_budget: int = 128  # the same while an answer is read as it comes, since it pauses for a whole step
    max_sequences: int = MAX_SEQUENCES
    overlap: bool = False  # whether a step is launched before the previous one's tokens are read
    mixed: bool = True  # whether decode rows share a forward pass with prefill rows, or have one of their own
    decode_buckets: tuple[int, ...] = ()  # rows of a pass that only decodes
    prefill_buckets: tuple[int, ...] = ()  # all rows of a pass that prefills
    mixed_buckets: tuple[int, ...] = ()  # decode rows among those
    bucket_prompts: int = 8  # the most prompts in a padded prefill
    round_rows: int = MAX_SEQUENCES  # the most rows that a round of speculation verifies
    prefix_bytes: int | None = None  # the most that each pool of the cache keeps for prompts to come

    @staticmethod
    def for_device(device: torch.device) -> "EngineConfig":
        if device.type != "cuda":
            # A page costs the CPU memory only once it is touched, and old prefixes would in time touch them all.
            return EngineConfig(prefix_bytes=1_000_000_000)
        config = EngineConfig(
            token_budget=2048,
            streaming_budget=512,
            overlap=True,
            decode_buckets=DECODE_BUCKETS,
            prefill_buckets=PREFILL_BUCKETS,
            mixed_buckets=(8, 32, MAX_SEQUENCES),
        )
        if (gpu := jit.gpu_for(device)) is not None and not gpu.has_tensor_cores:
            # The SIMT GEMM rounds a large batch's activations to int8, which decode rows must be spared.
            return replace(config, mixed=False, prefill_buckets=_SHORT_PREFILL_BUCKETS, round_rows=8)
        return config

    def with_offloading(self) -> "EngineConfig":
        """A long prefill brings every offloaded expert over the link, so a smaller one would hardly be shorter."""
        short = tuple(size for size in self.prefill_buckets if size in _SHORT_PREFILL_BUCKETS)
        return replace(self, streaming_budget=self.token_budget, prefill_buckets=short)

    def decode_rows(self, decodes: int) -> int:
        """The rows of the table that so many sequences take in a pass that only decodes."""
        return min(round_up(decodes, self.decode_buckets), self.max_sequences)

    def mixed_rows(self, decodes: int) -> int:
        """The rows that so many decoding sequences take in a pass that also prefills."""
        return round_up(decodes, self.mixed_buckets) if decodes and self.mixed else 0


def round_up(size: int, buckets: tuple[int, ...]) -> int:
    """The smallest bucket that holds `size`, or else `size` itself."""
    index = bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else size
