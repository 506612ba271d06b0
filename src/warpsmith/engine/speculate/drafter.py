"""What the engine asks of a drafter that has weights. It only ever affects speed, since every draft is verified."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from torch import Tensor

from warpsmith import jit
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.model import Cache, CacheSize, CacheSpec, Decoder
from warpsmith.ops.batch import ForwardBatch


class Drafter(ABC):
    """It is planned before the model is loaded, so that the memory plan can count it.

    Its cache has the model's pages. What it caches for a position may depend on no later token, and then prefix reuse,
    preemption and the rejection of drafts need nothing of it. A CUDA graph must be able to capture its work.
    """

    FOLLOW_COST: ClassVar[float]  # of `follow`, as a share of a pass of its own

    nbytes: int  # of its weights
    cache_specs: tuple[CacheSpec, ...]  # none is recurrent
    costs: PassCosts  # of one draft
    cache: Cache

    def load(self, decoder: Decoder, context: int, size: CacheSize) -> None:
        self._load_weights(decoder, context)
        self.cache = tuple(spec.allocate(size.count(spec.kind), decoder.device) for spec in self.cache_specs)

    @abstractmethod
    def _load_weights(self, decoder: Decoder, context: int) -> None: ...

    @abstractmethod
    def follow(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> None:
        """Caches the tokens of a pass that the model has run, and that gave `hidden`. Rejected drafts are padding."""

    @abstractmethod
    def draft(self, tokens: Tensor, batches: Sequence[ForwardBatch]) -> Iterator[Tensor]:
        """Yields the logits after each column of `tokens`, which the caller then draws the next column from.

        `tokens` is [sequences, width] and starts with each one's last token. There is a decode batch for each draft.
        """

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        """As for `Decoder`."""
        return False
