"""A routing rule, and its plain PyTorch reference."""

from dataclasses import dataclass

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.ops import checks

MAX_SLOTS = 32  # a lane of a warp holds each of a token's experts, and each group
MAX_EXPERTS = 4096
WARPS = 4  # of a block; each has a token
TINY = 1e-20  # DeepSeek's guard against sigmoids that are all zero


@dataclass(frozen=True)
class Routing:
    """The options of `route`."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    selection_bias: torch.Tensor | None = None
    groups: int | None = None
    top_groups: int | None = None
    group_score: str = "top2"
    scale: float = 1.0
    expert_scales: torch.Tensor | None = None  # multiply the weights last; only the engine has them, and with no bias

    def check(self, logits: torch.Tensor) -> None:
        experts = logits.shape[1]
        checks.check_count("the number of experts in logits", int(experts), MAX_EXPERTS)
        checks.check_choice("scoring", self.scoring, ("softmax", "sigmoid"))
        checks.check_choice("group_score", self.group_score, ("top2", "max"))
        checks.check_number("scale", self.scale)
        if self.selection_bias is not None:
            checks.check_tensor("selection_bias", self.selection_bias, [experts], checks.FLOATS, logits.device)
        eligible = experts
        if self.groups is not None or self.top_groups is not None:
            checks.check_count("groups", self.groups, min(experts, MAX_SLOTS))
            assert self.groups is not None
            checks.check_count("top_groups", self.top_groups, self.groups)
            assert self.top_groups is not None
            if experts % self.groups:
                raise ArgumentError(f"groups is {self.groups}; it should divide the {experts} experts")
            eligible = experts // self.groups * self.top_groups
        checks.check_count("top_k", self.top_k, min(eligible, MAX_SLOTS))

    def constants(self, logit: torch.dtype, experts: int) -> tuple[tuple[str, jit.Constant], ...]:
        """The macros of `choose.cuh`."""
        return (
            ("LOGIT", logit),
            ("EXPERTS", experts),
            ("TOP_K", self.top_k),
            ("SCORING", self.scoring),
            ("RENORMALIZE", bool(self.renormalize)),
            ("BIASED", self.selection_bias is not None),
            ("GROUPS", self.groups or 1),
            ("TOP_GROUPS", self.top_groups or 1),
            ("GROUP_SCORE", self.group_score),
            ("ROUTED_SCALE", float(self.scale)),
            ("EXPERTS_SCALED", self.expert_scales is not None),
        )

    def bias_argument(self) -> torch.Tensor | None:
        """A kernel has one table with a number for each expert, and its macros say which this is."""
        table = self.expert_scales if self.selection_bias is None else self.selection_bias
        return None if table is None else table.float().contiguous()


def reference(logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float()
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    biased = scores if routing.selection_bias is None else scores + routing.selection_bias.float()
    order = _best_first(logits if routing.selection_bias is None else biased)  # logits never tie by underflow

    if routing.groups and routing.top_groups:
        size = logits.shape[1] // routing.groups
        members = torch.unflatten(biased, 1, (routing.groups, size))
        leaders = _best_first(members)[..., : 2 if routing.group_score == "top2" else 1]
        rank = _best_first(members.gather(2, leaders).sum(2)).argsort(1)
        barred = rank.gather(1, order // size) >= routing.top_groups
        order = order.gather(1, barred.sort(dim=1, stable=True).indices)

    ids = order[:, : routing.top_k]
    if routing.renormalize and routing.scoring == "softmax":
        weights = logits.gather(1, ids).softmax(1)
    else:
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + TINY)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[ids]
    undefined = (logits if routing.selection_bias is None else logits + routing.selection_bias).isnan()
    return ids.int().contiguous(), weights * torch.where(undefined.any(1, keepdim=True), torch.nan, routing.scale)


def _best_first(values: torch.Tensor) -> torch.Tensor:
    """Indices along the last dimension from the largest value down. Ties keep their order, and NaN comes last."""
    return (-values).sort(dim=-1, stable=True).indices
