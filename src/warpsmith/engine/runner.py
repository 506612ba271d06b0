"""Put scheduled work on the device.

All that a decode step reads stays on the device, and the step's last kernel moves it on. While the batch
keeps its members the host therefore only replays a graph, and need not know the last token to do so.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from warpsmith.engine.graphs import Graphs
from warpsmith.engine.pages import pages_for
from warpsmith.engine.scheduler import Chunk
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.transfer import Download, upload
from warpsmith.model import Decoder
from warpsmith.ops.attention import Batch, Span
from warpsmith.ops.sample import Rows, sample

# The batch sizes that have a graph. A padding row reads experts like any other, which small batches feel.
BUCKETS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class Flight(NamedTuple):
    """Work that has been launched, and will give each of `batch` a token."""

    batch: list[Sequence]
    tokens: Download


class Runner:
    def __init__(self, decoder: Decoder, context: int, pages: int) -> None:
        self.device = device = decoder.device
        self.buckets: tuple[int, ...] = BUCKETS if device.type == "cuda" else tuple(range(1, BUCKETS[-1] + 1))
        self._decoder = decoder
        self._cache = decoder.new_cache(pages)
        self._rows = Rows.of([], BUCKETS[-1], decoder.spec.vocabulary).to(device)
        self._page_table = torch.zeros(BUCKETS[-1], pages_for(context), dtype=torch.int32, device=device)
        self._resident: list[Sequence] = []  # the batch that `_rows` holds
        self._resident_pages = 0  # how many of its pages `_page_table` holds; they only grow
        self._graphs = Graphs(device) if device.type == "cuda" else None
        self._capture(1)

    def prefill(self, chunk: Chunk) -> Flight:
        """Fill the cache, and sample for the sequences whose last token is in `chunk`."""
        self.forget()
        hidden = self._forward(chunk)
        batch, last_rows, row = [], [], 0
        for sequence, span in chunk:
            row += span.count
            if span.stop == len(sequence.tokens):
                batch.append(sequence)
                last_rows.append(row - 1)
        if batch:
            self._upload_rows(batch, len(batch))
            logits = self._decoder.logits(hidden.index_select(0, self._to_device(np.array(last_rows))))
            sample(logits, self._rows.first(len(batch)))
        return Flight(batch, Download(self._rows.tokens[: len(batch)]))

    def decode(self, batch: list[Sequence]) -> Flight:
        """Unless `batch` is the last call's again, the host must have all of its tokens."""
        size = self.prepare(batch)
        self.launch(size)
        return Flight(batch, Download(self._rows.tokens[: len(batch)]))

    def prepare(self, batch: list[Sequence]) -> int:
        """Upload what the device lacks for `batch`, and return the size of its bucket."""
        size = self.buckets[bisect_left(self.buckets, len(batch))]
        if batch != self._resident:
            self._capture(size)
            self._upload_rows(batch, size)
            self._resident, self._resident_pages = batch, 0
        pages = sum(len(sequence.pages) for sequence in batch)
        if pages != self._resident_pages:
            table = _page_table(batch, self._page_table.shape[1])
            upload(torch.from_numpy(table), self._page_table[: len(batch)])
            self._resident_pages = pages
        return size

    def launch(self, size: int) -> None:
        """One decode step of the batch that was prepared."""
        if self._graphs is None:
            self._decode_step(size)
        else:
            self._graphs.captured[size].replay()

    def forget(self) -> None:
        """Upload everything afresh for the next decode step."""
        self._resident = []

    def logits(self, sequence: Sequence, chunk_tokens: int) -> Iterator[torch.Tensor]:
        """The logits at every position, no more rows at a time than a decode step has."""
        length = len(sequence.tokens)
        for start in range(0, length, chunk_tokens):
            hidden = self._forward([(sequence, Span(start, min(chunk_tokens, length - start)))])
            yield from map(self._decoder.logits, torch.split(hidden, BUCKETS[-1]))

    def _decode_step(self, size: int) -> None:
        rows = self._rows.first(size)
        batch = Batch(rows.positions, self._page_table[:size], None)
        sample(self._decoder.logits(self._decoder.forward(rows.tokens, batch, self._cache)), rows)

    def _capture(self, size: int) -> None:
        if self._graphs is not None and size not in self._graphs.captured:
            self._upload_rows([], size)  # all padding, so that the trial run changes nothing
            self._graphs.capture(size, lambda: self._decode_step(size))

    def _forward(self, chunk: Chunk) -> torch.Tensor:
        tokens = np.concatenate([sequence.tokens[span.start : span.stop] for sequence, span in chunk])
        positions = np.concatenate([np.arange(span.start, span.stop) for _, span in chunk])
        table = _page_table([sequence for sequence, _ in chunk], self._page_table.shape[1])
        batch = Batch(self._to_device(positions), self._to_device(table), tuple(span for _, span in chunk))
        return self._decoder.forward(self._to_device(tokens), batch, self._cache)

    def _upload_rows(self, batch: list[Sequence], size: int) -> None:
        histories = [(sequence.tokens, sequence.sampling) for sequence in batch]
        rows = Rows.of(histories, size, self._decoder.spec.vocabulary)
        for source, target in zip(rows, self._rows.first(size), strict=True):
            upload(source, target)

    def _to_device(self, values: np.ndarray) -> torch.Tensor:
        source = torch.from_numpy(values.astype(np.int32, copy=False))
        return upload(source, torch.empty_like(source, device=self.device))


def _page_table(batch: list[Sequence], width: int) -> np.ndarray:
    table = np.zeros((len(batch), width), np.int32)
    for row, sequence in zip(table, batch, strict=True):
        row[: len(sequence.pages)] = sequence.pages
    return table
