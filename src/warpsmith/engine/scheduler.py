"""Decide what runs next and give it pages. Nothing here touches a tensor."""

from collections import deque
from collections.abc import Iterable

from warpsmith.engine.pages import PagePool, pages_for
from warpsmith.engine.sequence import Sequence
from warpsmith.ops.attention import Span

Chunk = list[tuple[Sequence, Span]]


class Scheduler:
    """First come, first served. When pages run out the youngest gives up its own, to be recomputed later.

    The pool holds any one sequence whole, so the oldest always makes progress.
    """

    def __init__(self, pages: int, most_running: int, chunk_tokens: int) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.most_running = most_running
        self.chunk_tokens = chunk_tokens

    def prefill(self) -> Chunk:
        """Schedule the next chunk of prompts. It is empty when every running sequence is ready to decode."""
        while self._can_admit():
            sequence = self.waiting.popleft()
            self.pool.grow(sequence.pages, len(sequence.tokens))
            self.running.append(sequence)
        chunk, room = [], self.chunk_tokens
        for sequence in self.running:
            missing = len(sequence.tokens) - sequence.cached
            if missing > 1 and room:
                span = Span(sequence.cached, min(missing, room))
                chunk.append((sequence, span))
                sequence.cached += span.count
                room -= span.count
        return chunk

    def decode(self) -> list[Sequence]:
        """Schedule one more token for each running sequence that there are pages for."""
        while not self._can_grow():
            self.waiting.appendleft(self.running.pop())
            self.pool.release(self.waiting[0].pages)
            self.waiting[0].cached = 0
        for sequence in self.running:
            sequence.cached += 1
            self.pool.grow(sequence.pages, sequence.cached)
        return list(self.running)

    def can_repeat(self, batch: list[Sequence]) -> bool:
        """Whether `batch`, whose tokens are still to come, decodes again next unless one is an end token."""
        return (
            batch == self.running
            and all(sequence.cached + 1 < sequence.limit for sequence in batch)
            and self._can_grow()
            and not self._can_admit()
        )

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Forget the cache, whatever state this was left in, and let `sequences` wait to be recomputed."""
        self.pool, self.running, self.waiting = PagePool(self.pool.size), [], deque(sequences)
        for sequence in self.waiting:
            sequence.pages, sequence.cached = [], 0

    def _can_admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.most_running:
            return False
        # With a page to spare for each, a newcomer is not evicted as soon as it has been prefilled.
        return pages_for(len(self.waiting[0].tokens) + 1) + len(self.running) <= self.pool.free

    def _can_grow(self) -> bool:
        needed = sum(pages_for(sequence.cached + 1) - len(sequence.pages) for sequence in self.running)
        return needed <= self.pool.free
