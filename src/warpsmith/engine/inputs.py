"""The prefill rows of a forward pass as one int32 buffer, which takes one copy to upload."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from warpsmith.engine.sequence import Chunk

Array = TypeVar("Array", np.ndarray, Tensor)


class PrefillInputs(NamedTuple, Generic[Array]):
    """Views of the buffer. All but the first and the last are fields of `ForwardBatch`."""

    tokens: Array
    positions: Array
    snapshots: Array
    cu_seqlens_q: Array
    state_slots: Array
    page_tables: Array
    sampled_rows: Array  # the rows of the whole pass whose logits are wanted


class PassShape(NamedTuple):
    """The sizes of a forward pass that prefills, padding included. A graph serves one shape."""

    decode_rows: int
    prefill_rows: int
    prompts: int
    page_tables: int
    pages: int  # in a row of a page table

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def unpack(self, buffer: Array) -> PrefillInputs[Array]:
        views, end = [], 0
        for shape in self._shapes():
            start, end = end, end + math.prod(shape)
            views.append(buffer[start:end].reshape(shape))
        return PrefillInputs(*views)

    def pack(self, chunks: list[Chunk], decodes: int) -> np.ndarray:
        """The sampled rows are those of the `decodes`, and then the last of each chunk that ends its sequence."""
        buffer = np.zeros(self.size, np.int32)
        inputs, sampled, end = self.unpack(buffer), list(range(decodes)), 0
        inputs.positions[:] = inputs.snapshots[:] = -1
        for index, (sequence, span) in enumerate(chunks):
            first, end = end, end + span.length
            inputs.tokens[first:end] = sequence.tokens[span.start : span.stop]
            inputs.positions[first:end] = np.arange(span.start, span.stop)
            inputs.cu_seqlens_q[index + 1 :] = end
            inputs.state_slots[index] = sequence.slot or 0
            for table, pages in enumerate(sequence.page_tables):
                inputs.page_tables[table, index, : len(pages)] = pages
            for length, slot in sequence.snapshots.items():
                inputs.snapshots[first + length - 1 - span.start] = slot
            if span.stop == len(sequence.tokens):
                sampled.append(self.decode_rows + end - 1)
        inputs.sampled_rows[: len(sampled)] = sampled
        return buffer

    def _shapes(self) -> list[tuple[int, ...]]:
        rows, prompts = (self.prefill_rows,), self.prompts
        tables = self.page_tables, prompts, self.pages
        return [rows, rows, rows, (prompts + 1,), (prompts,), tables, (self.decode_rows + prompts,)]
