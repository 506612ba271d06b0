"""A router that one token's output projection computes beside its result, which saves the router's launch.

The router reads norm(y), where y = residual + scale * W x. Its logits are linear in y but for the norm's division, so

    logits * rms(y) = R residual + (scale * R W) x,  where R = router * norm_weight

and both matrices can be made when the model loads. Those scores rank the experts as the logits do.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.formats import Weight, plain
from warpsmith.ops.checks import without_autocast

BLOCK_EXPERTS = 2
WIDEST_INPUT = 8192  # a block holds its rows in registers


@dataclass(frozen=True)
class FoldedRouter:
    of_residual: Tensor  # float32 [experts, hidden]
    of_input: Tensor  # [experts, width], in the model's type

    @property
    def experts(self) -> int:
        return self.of_input.shape[0]

    @without_autocast
    def fill(self, router: Weight, norm_weight: Tensor, projection: Weight, scale: float) -> None:
        """Computes both matrices on the host, so that loading needs neither cuBLAS nor room for it."""
        rows, weight = (plain(matrix, torch.float32).cpu().float() for matrix in (router, projection))
        rows = rows * norm_weight.cpu()
        self.of_residual.copy_(rows)
        self.of_input.copy_((scale * rows @ weight).to(self.of_input.dtype))
