"""One call of `attention`, in the single form that the reference and every kernel take."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit

FP8 = torch.float8_e4m3fn
MAX_ROWS = 1 << 29  # kernels add and subtract positions in 32 bits


class Call(NamedTuple):
    """A sequence's keys are its slots `kv_starts` to `kv_lengths - 1`, both kept within `capacity`. Its last query
    stands at the last of them, and the others before it in order."""

    q: Tensor  # [sequences, heads, queries, width]; with `q_starts`, [1, heads, tokens, width]
    k: Tensor  # [sequences or pages, key_value heads, slots, width]
    v: Tensor  # the same, of its own width
    scale: float  # not negative
    causal: bool = False
    window: int | None = None  # only if causal
    sinks: Tensor | None = None  # float32 [heads]: a score that joins the softmax as it is, with a value of zero
    kv_starts: Tensor | None = None  # int32 [sequences]
    kv_lengths: Tensor | None = None  # int32 [sequences]
    page_table: Tensor | None = None  # int32 [sequences, pages]; entries that hold no visible key are never read
    q_starts: Tensor | None = None  # int32 [sequences + 1]
    q_scale: Tensor | None = None  # float32 [heads], of any stride
    k_scale: Tensor | None = None  # float32 [key_value heads], of any stride
    v_scale: Tensor | None = None  # the same

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.q_starts is None else self.q_starts.shape[0] - 1

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def capacity(self) -> int:
        """The slots that a sequence has room for."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def output_type(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype

    def results(self, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        """Room for the output and for each row's log of its sum of exponentials, both indexed as `q` is."""
        batch, heads, queries, _ = self.q.shape
        tokens_first = self.q_starts is not None or self.q.stride(1) < self.q.stride(2)

        def empty(dtype: torch.dtype, *last: int) -> Tensor:
            if tokens_first:
                return self.q.new_empty(batch, queries, heads, *last, dtype=dtype).transpose(1, 2)
            return self.q.new_empty(batch, heads, queries, *last, dtype=dtype)

        return empty(self.output_type, self.v.shape[3]), empty(torch.float32) if with_lse else None


def scales_argument(scales: Tensor | None) -> jit.Argument:
    """A kernel's `Scales`."""
    return scales, 0 if scales is None else scales.stride(0)
