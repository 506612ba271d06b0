"""Put scheduled work on the device.

All that a decode step reads stays on the device, and the step's last kernel moves it on. While the batch
keeps its members the host therefore only replays a graph, and need not know the last token to do so.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from warpsmith import jit
from warpsmith.engine.chains import Chains
from warpsmith.engine.graphs import Graphs
from warpsmith.engine.pages import pages_for
from warpsmith.engine.sampler import Flight, Sampler
from warpsmith.engine.scheduler import Chunk
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.swapper import ExpertSwapper
from warpsmith.engine.transfer import to_device, upload
from warpsmith.model import Decoder
from warpsmith.ops.attention import Batch, Span
from warpsmith.ops.delta import DeltaState, Slots
from warpsmith.ops.sample import Sampling

# The batch sizes that have a graph. A padding row reads experts like any other, which small batches feel.
BUCKETS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class Step(NamedTuple):
    """A kind of decode step. Each has its own graph, so a batch pays only for what it asks."""

    size: int
    ranked: bool  # with log-probabilities


class Runner:
    def __init__(self, decoder: Decoder, context: int, pages: int, slots: int = 0) -> None:
        self.device = device = decoder.device
        self.buckets: tuple[int, ...] = BUCKETS if device.type == "cuda" else tuple(range(1, BUCKETS[-1] + 1))
        self._decoder = decoder
        self._context = context
        self._cache = decoder.new_cache(pages, slots)
        self._paged = [tensor for layer in self._cache if not isinstance(layer, DeltaState) for tensor in layer]
        self._recurrent = [tensor for layer in self._cache if isinstance(layer, DeltaState) for tensor in layer]
        self._sampler = Sampler(BUCKETS[-1], decoder.spec.vocabulary, device)
        self._page_table = torch.zeros(BUCKETS[-1], pages_for(context), dtype=torch.int32, device=device)
        self._slots = self._page_table.new_zeros(BUCKETS[-1]) if self._recurrent else None
        self._resident: list[Sequence] = []  # the batch that `_sampler` holds
        self._resident_pages = 0  # how many of its pages `_page_table` holds; they only grow
        self._graphs = Graphs(device) if device.type == "cuda" else None
        self._chains: Chains | None = None  # made by `warm_up`: they repay their capture only over many requests
        self._swapper = ExpertSwapper(decoder.pools) if decoder.pools else None
        self._capture(Step(1, ranked=False))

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
            self._sampler.load(batch, len(batch))
            logits = self._decoder.logits(hidden.index_select(0, to_device(np.array(last_rows), self.device)))
            self._sampler.draw(logits, self._sampler.ranked)
        return self._sampler.flight(batch)

    def decode(self, batch: list[Sequence]) -> Flight:
        """Unless `batch` is the last call's again, the host must have all of its tokens."""
        self.launch(self.prepare(batch))
        return self._sampler.flight(batch)

    def prepare(self, batch: list[Sequence]) -> Step:
        """Upload what the device lacks for `batch`, and return the step that suits it."""
        size = self.buckets[bisect_left(self.buckets, len(batch))]
        if batch != self._resident:
            self._capture(Step(size, any(sequence.alternatives is not None for sequence in batch)))
            self._sampler.load(batch, size)
            if self._slots is not None:
                upload(
                    torch.tensor([one.slot for one in batch], dtype=torch.int32, device="cpu"),
                    self._slots[: len(batch)],
                )
            self._resident, self._resident_pages = batch, 0
        pages = sum(len(sequence.pages) for sequence in batch)
        if pages != self._resident_pages:
            table = _page_table(batch, self._page_table.shape[1])
            upload(torch.from_numpy(table), self._page_table[: len(batch)])
            self._resident_pages = pages
        return Step(size, self._sampler.ranked)

    def launch(self, step: Step) -> None:
        """One decode step of the batch that was prepared."""
        if self._graphs is None:
            self._decode_step(step)
        else:
            self._graphs.captured[step].replay()
        if self._swapper is not None:
            self._swapper.after_step()

    def forget(self) -> None:
        """Upload everything afresh for the next decode step."""
        self._resident = []

    def copy_page(self, source: int, target: int) -> None:
        _copy(self._paged, source, target)

    def copy_slot(self, source: int, target: int) -> None:
        for kind in self._recurrent[::2], self._recurrent[1::2]:  # PyTorch makes one launch only of one type
            _copy(kind, source, target)

    def logits(self, sequence: Sequence, chunk_tokens: int) -> Iterator[torch.Tensor]:
        """The logits at every position, no more rows at a time than a decode step has."""
        length = len(sequence.tokens)
        for start in range(0, length, chunk_tokens):
            hidden = self._forward([(sequence, Span(start, min(chunk_tokens, length - start)))])
            yield from map(self._decoder.logits, torch.split(hidden, BUCKETS[-1]))

    def warm_up(self, chunk_tokens: int) -> None:
        """Compile every kernel and capture every graph that a request could need. It spoils the cache.

        Ops choose their kernels by ranges of token counts, and each range has a bucket or a power of two in it.
        """
        if jit.gpu_for(self.device) is None:
            return
        self._sampler.load([], BUCKETS[-1])
        for size in reversed(self.buckets):  # the largest first, so that the others fit in its scratch
            for step in Step(size, ranked=False), Step(size, ranked=True):
                self._capture(step)
                self.launch(step)  # a graph's first launch also uploads it
        chains, self._chains = self._chains, None
        if chains is None and self._graphs is not None:
            chains = Chains(self._decoder, self._cache, self._graphs, self._page_table.shape[1])

        # Prefills come last, since a capture empties PyTorch's cache of the memory that they will need again.
        powers = (1 << bits for bits in range(chunk_tokens.bit_length()))
        for count in sorted({min(count, chunk_tokens) for count in (chunk_tokens, *powers, *self.buckets)}):
            self.prefill(self._dummy_chunk(count))
        self.copy_page(0, len(self._paged[0]) - 1)
        if self._recurrent:
            self.copy_slot(0, len(self._recurrent[0]) - 1)
        self._chains = chains

    def _dummy_chunk(self, count: int) -> Chunk:
        """`count` tokens, in prompts that use every option and lie wholly on page 0 and in slot 0."""
        chunk, sampling = [], Sampling(presence_penalty=1)
        for start in range(0, count, self._context)[: BUCKETS[-1]]:
            length = min(self._context, count - start)
            tokens = [(start + index) % self._decoder.spec.vocabulary for index in range(length)]
            sequence = Sequence(tokens, length - 1, length, frozenset(), sampling, alternatives=0, slot=0)
            chunk.append((sequence, Span(0, length)))
        return chunk

    def _decode_step(self, step: Step) -> None:
        rows = self._sampler.rows.first(step.size)
        slots = None if self._slots is None else Slots(self._slots[: step.size])
        batch = Batch(rows.positions, self._page_table[: step.size], slots=slots)
        self._sampler.draw(self._decoder.logits(self._decoder.forward(rows.tokens, batch, self._cache)), step.ranked)

    def _capture(self, step: Step) -> None:
        if self._graphs is not None and step not in self._graphs.captured:
            self._sampler.load([], step.size)  # all padding, so that the trial run changes nothing
            self._graphs.capture(step, lambda: self._decode_step(step))

    def _forward(self, chunk: Chunk) -> torch.Tensor:
        tokens = np.concatenate([sequence.tokens[span.start : span.stop] for sequence, span in chunk])
        positions = np.concatenate([np.arange(span.start, span.stop) for _, span in chunk])
        table = _page_table([sequence for sequence, _ in chunk], self._page_table.shape[1])
        spans = tuple(span for _, span in chunk)
        places = _slot_tables(chunk) if self._recurrent else ()
        if self._chains is not None and self._chains.suit(positions, len(chunk)):
            return self._chains.forward(tokens, positions, table.repeat([span.count for span in spans], axis=0), places)
        slots = Slots(*(to_device(values, self.device) for values in places)) if places else None
        batch = Batch(to_device(positions, self.device), to_device(table, self.device), spans, slots=slots)
        return self._decoder.forward(to_device(tokens, self.device), batch, self._cache)


def _copy(tensors: list[torch.Tensor], source: int, target: int) -> None:
    torch._foreach_copy_([tensor[target] for tensor in tensors], [tensor[source] for tensor in tensors])


def _slot_tables(chunk: Chunk) -> tuple[np.ndarray, ...]:
    """The fields of `Slots`."""
    starts = np.cumsum([0, *(span.count for _, span in chunk)])
    snapshots = np.full(starts[-1], -1)
    for row, (sequence, span) in zip(starts, chunk, strict=False):
        for length, slot in sequence.snapshots.items():
            snapshots[row + length - 1 - span.start] = slot
    return np.array([sequence.slot for sequence, _ in chunk]), starts, snapshots


def _page_table(batch: list[Sequence], width: int) -> np.ndarray:
    table = np.zeros((len(batch), width), np.int32)
    for row, sequence in zip(table, batch, strict=True):
        row[: len(sequence.pages)] = sequence.pages
    return table
