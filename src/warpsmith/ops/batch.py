"""The tokens of one forward pass: where each stands in its sequence, and where that sequence is cached."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

PAGE_TOKENS = 32
MAX_DRAFTS = 7  # that follow a sequence's last token in one pass


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Span(NamedTuple):
    """A sequence's new tokens, at positions `start` to `stop - 1`."""

    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    """Decode rows come first, one for each sequence. Prefill rows follow, packed sequence after sequence.

        rows         d0 d1 -- | a0 a1 a2 b0 b1 -- --       `--` is padding, at position -1
        sequences     0  1  2 |  3        4        5       cu_seqlens_q = [0, 3, 5, 5]

    Kernels read all of this on the device, so one CUDA graph serves every batch of the same shape. A padding row writes
    nothing to the cache and has a finite result. No state slot may be named twice.

    A batch that verifies drafts has no prefill rows, and `width` decode rows for each sequence: its last token, then
    its drafts, then padding. To reject drafts, the next batch simply starts at the position of the first of them.

        rows         d0 x1 x2 x3 | d1 y1 -- -- | -- -- -- --       width = 4
    """

    positions: Tensor  # int32 [tokens]
    page_table: Tensor  # int32 [sequences, pages]; entries that hold no visible key are never read
    cu_seqlens_q: Tensor | None = None  # int32 [prefill sequences + 1], from the first prefill row; None if all decode
    spans: tuple[Span, ...] | None = None  # the host's copy of the prefills, which a graph or a padded batch lacks
    window_page_table: Tensor | None = None  # for sliding-window layers, if they have pages apart
    state_slots: Tensor | None = None  # int32 [sequences], for recurrent layers
    snapshots: Tensor | None = None  # int32 [prefill rows]: -1, or at a page's end a slot that gets a copy of the state
    width: int = 1
    first_key: int = 0  # with one decode row a sequence: the first position that it sees, and may stand at

    @classmethod
    def of_spans(cls, spans: Sequence[Span], page_table: Tensor, **fields: Any) -> "ForwardBatch":
        """A batch that is all prefill, with no padding."""
        positions = [position for span in spans for position in range(span.start, span.stop)]
        bounds = list(itertools.accumulate((span.length for span in spans), initial=0))
        return cls(page_table.new_tensor(positions), page_table, page_table.new_tensor(bounds), tuple(spans), **fields)

    @property
    def num_decode(self) -> int:
        return len(self.page_table) - (0 if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1)

    @property
    def context(self) -> int:
        """The positions that the page table has room for."""
        return self.page_table.shape[1] * PAGE_TOKENS

    def map(self, op: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Calls `op(*rows of inputs, batch)` on the decode rows and on the prefill rows, whose kernels differ."""
        if self.cu_seqlens_q is None or not self.num_decode:
            return op(*inputs, self)
        return torch.cat([op(*(x[rows] for x in inputs), part) for rows, part in self.parts])

    @cached_property
    def parts(self) -> list[tuple[slice, "ForwardBatch"]]:
        """The decode rows and the prefill rows, each as a batch, if there are such."""
        if self.cu_seqlens_q is None or not self.num_decode:
            return [(slice(None), self)]

        def part(rows: slice, **fields: Any) -> tuple[slice, ForwardBatch]:
            names = "positions", "page_table", "window_page_table", "state_slots"
            sliced: dict[str, Any] = {name: x[rows] for name in names if (x := getattr(self, name)) is not None}
            return rows, replace(self, **sliced, **fields)

        decode, prefill = slice(self.num_decode), slice(self.num_decode, None)
        return [part(decode, cu_seqlens_q=None, spans=None, snapshots=None), part(prefill)]

    @cached_property
    def windowed(self) -> "ForwardBatch":
        """The batch as sliding-window layers see it."""
        if self.window_page_table is None:
            return self
        return replace(self, page_table=self.window_page_table, window_page_table=None)

    @cached_property
    def by_token(self) -> "ForwardBatch":
        """Each token as a decode row with its own row of the page table. The batch is all decode or all prefill."""
        if self.cu_seqlens_q is not None:
            return ForwardBatch(self.positions, self.page_table.index_select(0, self.sequence_of_row))
        if self.width == 1:
            return self
        return ForwardBatch(
            self.positions, self.page_table[:, None].expand(-1, self.width, -1).contiguous().flatten(0, 1)
        )

    @property
    def rows(self) -> tuple[Tensor, Tensor | None, int, int]:
        """A kernel's `BatchRows`. The batch is all decode or all prefill."""
        sequences = None if self.cu_seqlens_q is None else self.sequence_of_row
        return self.positions, sequences, self.width, len(self.positions)

    def read_spans(self) -> Iterator[tuple[int, slice, Span]]:
        """Each sequence that has tokens, their rows, and their positions. For references, as `rows` is for kernels."""
        positions = self.positions.tolist()
        starts = range(0, len(positions) + 1, self.width) if self.cu_seqlens_q is None else self.cu_seqlens_q.tolist()
        for sequence, (start, stop) in enumerate(itertools.pairwise(starts)):
            if length := sum(position >= 0 for position in positions[start:stop]):
                yield sequence, slice(start, start + length), Span(positions[start], length)

    def map_as_prefill(self, op: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """As `map`, with the tokens of a batch of drafts as prefill rows. For references, since it reads positions."""
        rows, packed = self._as_prefill
        output = op(*(x[rows] for x in inputs), packed)
        return output.new_zeros(len(self.positions), output.shape[1]).index_copy_(0, rows, output)

    @cached_property
    def kv_starts(self) -> Tensor | None:
        """`first_key` for each decode row, unless it is 0."""
        return torch.full_like(self.positions, self.first_key) if self.first_key else None

    @cached_property
    def _as_prefill(self) -> tuple[Tensor, "ForwardBatch"]:
        each = self.positions.view(-1, self.width).tolist()
        spans = [Span(max(positions[0], 0), sum(position >= 0 for position in positions)) for positions in each]
        return (self.positions >= 0).nonzero().flatten(), ForwardBatch.of_spans(spans, self.page_table)

    # These are for a batch that is all prefill. They are computed on the device, once for all layers.

    @cached_property
    def sequence_of_row(self) -> Tensor:
        """int32 [tokens]: each token's row of the page table. Padding rows get the last."""
        assert self.cu_seqlens_q is not None
        rows = torch.arange(len(self.positions), dtype=torch.int32, device=self.positions.device)
        return torch.searchsorted(self.cu_seqlens_q[1:-1], rows, right=True, out_int32=True)

    @cached_property
    def kv_lengths(self) -> Tensor:
        """int32 [sequences]: each sequence's length with its new tokens. It is meaningless for one that has none."""
        assert self.cu_seqlens_q is not None
        return self.positions.index_select(0, (self.cu_seqlens_q[1:] - 1).clamp_(min=0)) + 1
