"""Drafts from the model's own multi-token prediction (MTP) head."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpsmith.checkpoint import LoadPlan, WeightName, WeightStore
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.model import Decoder, mtp
from warpsmith.ops.batch import ForwardBatch


class MtpDrafter(Drafter):
    FOLLOW_COST = 0.1

    def __init__(
        self,
        model: LoadPlan,
        device: torch.device,
        quantize: str | None,
        cache_dtype: torch.dtype,
        weights: WeightStore,
    ) -> None:
        self._plan = plan = mtp.plan_head(weights, model, device, quantize)
        self.nbytes, self.cache_specs = plan.nbytes, mtp.cache_specs(plan, cache_dtype)
        head = plan if WeightName("head") in plan.definitions else model
        self.costs = PassCosts.of(plan, self.cache_specs, device, head=head)

    def _load_weights(self, decoder: Decoder, context: int) -> None:
        self.head = mtp.load_head(self._plan, decoder, context)
        del self._plan  # it keeps the checkpoint's files mapped

    def follow(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> None:
        self.head.append(tokens, hidden, batch, self.cache)

    def draft(self, tokens: Tensor, batches: Sequence[ForwardBatch]) -> Iterator[Tensor]:
        state = None
        for column, batch in enumerate(batches):
            state = self.head.forward(tokens[:, column], state, batch, self.cache)
            yield self.head.logits(state)
