"""Drafts from a smaller model with the same vocabulary."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import Checkpoint
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.errors import ArgumentError
from warpsmith.model import CacheKind, Decoder, cache_specs, folded_bytes, load_decoder, plan_load
from warpsmith.ops.batch import ForwardBatch

_MAX_PADDING = 512  # the models of a family pad one vocabulary to different sizes
_COMPARED_TOKENS = 1000
_NEVER = -1e30  # the logit of a token that only the model has


class ModelDrafter(Drafter):
    FOLLOW_COST = 0.9  # all but its head

    def __init__(self, draft: Checkpoint, model: Checkpoint, device: torch.device, quantize: str | None) -> None:
        _check_vocabulary(draft, model)
        self._plan = plan = plan_load(draft, device, quantize)
        self._vocabulary = model.spec.vocabulary
        self.nbytes = plan.nbytes + (folded_bytes(plan) if jit.gpu_for(device) else 0)
        self.cache_specs = cache_specs(plan.spec, plan.dtype, plan.dtype)
        if any(spec.kind is CacheKind.RECURRENT for spec in self.cache_specs):
            raise ArgumentError("draft_model has recurrent layers; it should have only attention")
        self.costs = PassCosts.of(plan, self.cache_specs, device)

    def _load_weights(self, decoder: Decoder, context: int) -> None:
        self.decoder = load_decoder(self._plan, decoder.device, context=context)
        del self._plan  # it keeps the checkpoint's files mapped

    def follow(self, tokens: Tensor, hidden: Tensor, batch: ForwardBatch) -> None:
        self._forward(tokens, batch)

    def draft(self, tokens: Tensor, batches: Sequence[ForwardBatch]) -> Iterator[Tensor]:
        for column, batch in enumerate(batches):
            logits = self.decoder.logits(self._forward(tokens[:, column], batch))
            missing = self._vocabulary - logits.shape[1]
            yield torch.nn.functional.pad(logits, (0, missing), value=_NEVER) if missing else logits

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        return self.decoder.needs_spans(gpu)

    def _forward(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        known = self.decoder.spec.vocabulary
        return self.decoder.forward(
            tokens.clamp(max=known - 1) if known < self._vocabulary else tokens, batch, self.cache
        )


def _check_vocabulary(draft: Checkpoint, model: Checkpoint) -> None:
    """Another vocabulary would give right answers too, but no draft would ever be accepted."""
    sizes = draft.spec.vocabulary, model.spec.vocabulary
    if max(sizes) - min(sizes) > _MAX_PADDING:
        raise ArgumentError(
            f"draft_model has {sizes[0]:,} tokens; it should have the model's vocabulary of {sizes[1]:,}"
        )
    if draft.tokenizer and model.tokenizer:
        for token in range(0, min(sizes), min(sizes) // _COMPARED_TOKENS + 1):
            ours, theirs = (tokenizer.token_bytes(token, False) for tokenizer in (model.tokenizer, draft.tokenizer))
            if ours and theirs and ours != theirs:
                raise ArgumentError(
                    f"draft_model's token {token} is {theirs!r}; it should be {ours!r}, as in the model's vocabulary"
                )
