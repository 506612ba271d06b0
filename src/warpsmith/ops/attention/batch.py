"""Where the tokens of a step stand in their sequences, and where those lie in the paged cache."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from warpsmith.ops.slots import Slots

PAGE_TOKENS = 32


@dataclass(frozen=True)
class Span:
    """A sequence's new tokens, at positions `start` to `stop - 1`."""

    start: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.count


@dataclass(frozen=True, eq=False)
class Batch:
    """The tokens of one step.

    With `spans`, they are each sequence's new tokens, packed in order. Without, this is a decode step: token
    i is the next of sequence i, and only the device knows the lengths. A position of -1 then marks a padding
    row, which writes nothing and gives zeros; so does any position beyond the page table or the RoPE table.

    In a `chained` decode step, several rows may be successive tokens of one sequence, each with a copy of its pages.
    So a few new tokens can be prefilled in a graph. It has no padding rows: repeat the last one instead.
    """

    positions: Tensor  # int32 [tokens]
    page_table: Tensor  # int32 [sequences, pages]; entries that hold no visible key are never read
    spans: tuple[Span, ...] | None = None
    chained: bool = False
    slots: Slots | None = None  # for a model with recurrent layers

    @property
    def context(self) -> int:
        """The positions that the page table has room for."""
        return self.page_table.shape[1] * PAGE_TOKENS

    @cached_property
    def sequences(self) -> Tensor:
        """int32 [tokens]: each token's row of the page table. Made on the device, so nothing waits."""
        if self.spans is None:
            return torch.arange(len(self.positions), dtype=torch.int32, device=self.positions.device)
        return torch.cat([self.positions.new_full((span.count,), i) for i, span in enumerate(self.spans)])

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The spans as `attention` takes them: `q_starts` and `kv_lengths`. Made on the device too."""
        numbers = torch.arange(len(self.page_table) + 1, dtype=torch.int32, device=self.positions.device)
        starts = torch.searchsorted(self.sequences, numbers, out_int32=True)
        return starts, self.positions.index_select(0, (starts[1:] - 1).clamp_(min=0)) + 1


def gather(keys: Tensor, values: Tensor, pages: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Copy positions `start` to `stop - 1` of the sequence on `pages`, as [heads, positions, width]."""
    _, heads, _, width = keys.shape
    first, skipped = divmod(start, PAGE_TOKENS)
    pages = pages[first : (stop - 1) // PAGE_TOKENS + 1]
    blocks = torch.arange(heads, device=pages.device)[:, None].add(pages, alpha=heads).flatten()

    def read(cache: Tensor) -> Tensor:
        whole_pages = cache.flatten(0, 1).index_select(0, blocks).view(heads, -1, width)
        return whole_pages.narrow(1, skipped, stop - start)

    return read(keys), read(values)
