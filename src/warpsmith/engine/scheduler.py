"""Decide what runs next and give it pages and slots. Nothing here touches a tensor."""

from collections import OrderedDict
from collections.abc import Iterable

from warpsmith.engine.pages import PagePool, pages_for
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.states import StatePool, snapshot_lengths
from warpsmith.ops.attention import PAGE_TOKENS, Span

Chunk = list[tuple[Sequence, Span]]


class Scheduler:
    """First come, first served. When pages run out the youngest gives up its own, to be recomputed later.

    The pool holds any one sequence whole, so the oldest always makes progress.
    """

    def __init__(self, pool: PagePool, max_running: int, chunk_tokens: int, states: StatePool | None = None) -> None:
        self.pool = pool
        self.states = states  # for a model with recurrent layers
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue that anyone can leave at once
        self.running: list[Sequence] = []  # only the last can be part of the way through its prompt
        self.max_running = max_running
        self.chunk_tokens = chunk_tokens
        self.owes_decode = False  # whether the last chunk kept waiting an answer that somebody watches

    def prefill(self) -> Chunk:
        """Schedule the next chunk of prompts. It is empty when every running sequence is ready to decode.

        A request is admitted only when the chunk has room, so that it finds all that earlier chunks have cached.
        """
        chunk, room, ready = [], self.chunk_tokens, self._ready()
        unfinished = self.running[len(ready) :]
        while room and (unfinished or self._can_admit()):
            sequence = unfinished.pop() if unfinished else self._admit()
            if sequence.missing > 1:
                span = Span(sequence.cached, min(sequence.missing, room))
                chunk.append((sequence, span))
                sequence.cached += span.count
                room -= span.count
                self._plan_snapshots(sequence, span)
        self.owes_decode = bool(chunk) and any(sequence.watched for sequence in ready)
        return chunk

    def share(self, chunk: Chunk) -> None:
        """Let later prompts reuse the whole pages and the snapshots that `chunk`, which has been launched, makes."""
        for sequence, span in chunk:
            self.pool.share(sequence.pages, sequence.tokens[: span.stop - span.stop % PAGE_TOKENS], sequence.salt)
            while self.states and sequence.snapshots:
                length, slot = sequence.snapshots.popitem()
                self.states.release(slot, sequence.tokens[:length], sequence.salt)

    def decode(self) -> list[Sequence]:
        """Schedule one more token for each sequence that is ready, and that there are pages for."""
        self.owes_decode = False
        while not self._can_grow():
            self.waiting[youngest := self.running.pop()] = None
            self.waiting.move_to_end(youngest, last=False)
            self.release(youngest)
        batch = self._ready()
        for sequence in batch:
            sequence.cached += 1
            self.pool.grow(sequence.pages, sequence.cached)
        return batch

    def can_repeat(self, batch: list[Sequence]) -> bool:
        """Whether `batch`, whose tokens are still to come, decodes again next unless one is an end token."""
        return (
            batch == self.running
            and all(sequence.cached + 1 < sequence.limit for sequence in batch)
            and self._can_grow()
            and not self._can_admit()
        )

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Take back what `sequence` holds, and keep what it has cached for later prompts."""
        if self.states and sequence.slot is not None:
            self.states.release(sequence.slot, sequence.tokens[: sequence.cached], sequence.salt)
        self.pool.share(sequence.pages, sequence.tokens[: sequence.cached], sequence.salt)
        self.pool.release(sequence.pages)
        sequence.cached, sequence.slot = 0, None

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Forget the cache, whatever state this was left in, and let `sequences` wait to be recomputed."""
        self.pool, self.running = PagePool(self.pool.size, self.pool.max_idle), []
        self.waiting = OrderedDict.fromkeys(sequences)
        self.states = self.states and StatePool(self.states.size, self.states.max_idle)
        for sequence in self.waiting:
            sequence.pages, sequence.cached, sequence.slot, sequence.snapshots = [], 0, None, {}

    def _ready(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.missing <= 1]

    def _admit(self) -> Sequence:
        sequence = self.waiting.popitem(last=False)[0]
        shared = self.pool.match(sequence.tokens[:-1], sequence.salt) if self.states else 0
        sequence.cached = self.pool.reuse(sequence.pages, self._reusable(sequence), sequence.salt)
        if self.states:
            sequence.slot = self.states.resume(sequence.tokens[: sequence.cached], sequence.salt)
            sequence.snapshot_lengths = snapshot_lengths(sequence.cached, shared, sequence.prompt_length)
        if sequence.reused is None:
            sequence.reused = sequence.cached
        self.pool.grow(sequence.pages, len(sequence.tokens))
        self.running.append(sequence)
        return sequence

    def _reusable(self, sequence: Sequence) -> list[int]:
        """The most that `sequence` may take from the cache."""
        tokens, salt = sequence.tokens[:-1], sequence.salt  # the last must run, for its logits
        return tokens[: self.states.match(tokens[: self.pool.match(tokens, salt)], salt)] if self.states else tokens

    def _plan_snapshots(self, sequence: Sequence, span: Span) -> None:
        for length in sequence.snapshot_lengths:
            if self.states and self.states.free and span.start < length <= span.stop:
                sequence.snapshots[length] = self.states.take()

    def _can_admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running or (self.states and not self.states.free):
            return False
        # With a page to spare for each, a newcomer is not evicted as soon as it has been prefilled.
        sequence = next(iter(self.waiting))
        short = pages_for(len(sequence.tokens) + 1) + len(self.running) - self.pool.free
        return short <= 0 or short <= self.pool.already_held(self._reusable(sequence), sequence.salt)

    def _can_grow(self) -> bool:
        full = sum(sequence.cached >= len(sequence.pages) * PAGE_TOKENS for sequence in self.running)
        return full <= self.pool.free
