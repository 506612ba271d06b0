"""One interface over the three kinds of cache: paged, windowed and recurrent.

Work counts as done once it is launched, since whatever reads or overwrites a page later queues behind it.
"""

from typing import NamedTuple

from warpsmith.engine.cache.pages import PagePool
from warpsmith.engine.cache.radix import RadixTree
from warpsmith.engine.cache.states import StatePool
from warpsmith.engine.cache.windows import WindowCache
from warpsmith.engine.sequence import Chunk, Sequence
from warpsmith.model import CacheKind, CacheSize
from warpsmith.ops.batch import PAGE_TOKENS, Span, pages_for

_MIN_PREFIX = 8  # fewer tokens than this are not worth copying a page for
# A chat template ends a prompt with a few tokens, such as an opening <think>, that the next turn's prompt leaves out.
_TEMPLATE_SUFFIX_TOKENS = 8
_MIN_FORK_SAVING = 2 * PAGE_TOKENS  # a fork that lies nearer than this to a snapshot gets none


class Copy(NamedTuple):
    """A page or slot that the device must copy before the step's forward pass."""

    kind: CacheKind
    source: int
    target: int


class CacheManager:
    """A page in the radix tree is never written. Whoever holds it holds its ancestors too and lets go of them after
    it, so the page that has been idle longest is always a leaf."""

    def __init__(self, size: CacheSize, max_idle: CacheSize, window: int = 0) -> None:
        self.size, self._max_idle, self._window = size, max_idle, window
        self.reset()

    def reset(self) -> None:
        """Forgets everything, whatever state an interrupt left it in."""
        size, max_idle = self.size, self._max_idle
        self.pool, self.tree = PagePool(size.pages, max_idle.pages), RadixTree()
        self.states = StatePool(size.slots, max_idle.slots) if size.slots else None
        self.windows = None
        if size.window_pages:
            self.windows = WindowCache(PagePool(size.window_pages, max_idle.window_pages), self._window)
        self._copies: list[Copy] = []

    # ---- Is there room?

    def can_admit(
        self, sequence: Sequence, running: list[Sequence], scheduled: list[Chunk], reuse: bool = True
    ) -> bool:
        """With a page to spare for each that runs, so that a newcomer is not preempted right after its prefill."""
        needed = pages_for(min(len(sequence.tokens) + 1, sequence.limit))
        if self.states and not self.states.free:
            return False
        if self.windows and self.windows.spare([needed, *(len(other.pages) + 1 for other in running)], scheduled) < 0:
            return False
        short = needed + len(running) - self.pool.free
        if short <= 0 or not reuse:
            return short <= 0
        pages, length = self.match(sequence)
        return short <= sum(self.pool.ref_counts[page] > 0 for page in pages[: length // PAGE_TOKENS])

    def can_decode(self, running: list[Sequence], tokens: int = 1) -> bool:
        """Whether every one of `running` can have so many more tokens, which are fewer than fill a page."""
        grows = [min(each.reach + tokens, each.limit) > len(each.pages) * PAGE_TOKENS for each in running]
        counts = (len(sequence.pages) + new for sequence, new in zip(running, grows, strict=True))
        return sum(grows) <= self.pool.free and not (self.windows and self.windows.spare(counts) < 0)

    def max_chunk(self, sequence: Sequence, running: list[Sequence], scheduled: list[Chunk]) -> int:
        """The most tokens that `sequence` can prefill in a step that has `scheduled` other chunks. It is at least 1."""
        if windows := self.windows:
            spare = windows.spare((len(other.pages) for other in running), scheduled)
            if windows.extra(sequence, sequence.missing) > spare:
                return (max(spare, 0) + 1) * PAGE_TOKENS - 1
        return sequence.missing

    # ---- The life of a sequence

    def match(self, sequence: Sequence) -> tuple[list[int], int]:
        """The longest prefix that every kind of layer has cached: the tree's pages for it, and its length."""
        tokens = sequence.reusable
        pages, length = self.tree.match(tokens, sequence.salt)
        while length >= _MIN_PREFIX:
            agreed = self.states.match(tokens[:length], sequence.salt) if self.states else length
            agreed = self.windows.match(pages, agreed) if self.windows else agreed
            if agreed == length:
                return pages[: pages_for(length)], length
            length = agreed
        return [], 0

    def admit(self, sequence: Sequence, reuse: bool = True) -> None:
        """Starts `sequence` after its cached prefix, with pages for all its tokens.

        Whole pages are shared. One that matches in part is copied, since the rest of it will be written.
        """
        found, length = self.match(sequence) if reuse else ([], 0)
        sequence.cached, sequence.pages = length, list(map(self.pool.hold, found[: length // PAGE_TOKENS]))
        if reuse and (self.states or self.windows):
            sequence.forks = self._forks(sequence)
        if self.windows and (copy := self.windows.resume(sequence, found)):
            self._copy(CacheKind.WINDOWED, *copy)
        if self.states:
            snapshot, sequence.slot = self.states.resume(sequence.tokens[:length], sequence.salt)
            self._copy(CacheKind.RECURRENT, snapshot, sequence.slot)
        self._grow(sequence, len(sequence.tokens))
        if length % PAGE_TOKENS:
            self._copy(CacheKind.PAGED, found[-1], sequence.pages[len(found) - 1])

    def allocate(self, sequence: Sequence, tokens: int) -> Span:
        """Makes room for the next `tokens` of `sequence`, and counts them as cached."""
        span = Span(sequence.cached, tokens)
        sequence.cached = span.stop
        self.reserve(sequence, 0)
        if self.states and tokens > 1:
            for length in sequence.forks:
                if self.states.free and span.start < length <= span.stop:
                    sequence.snapshots[length] = self.states.take()
        return span

    def reserve(self, sequence: Sequence, drafts: int) -> None:
        """Makes room for drafts after the tokens that are allocated. They count as cached only once they `settle`."""
        sequence.unsettled += drafts
        self._grow(sequence, sequence.reach)
        if self.windows:
            self.windows.grow(sequence)

    @staticmethod
    def settle(sequence: Sequence, reserved: int, accepted: int) -> None:
        sequence.unsettled -= reserved
        sequence.cached += accepted

    def commit(self, sequence: Sequence, prefilled: bool) -> None:
        """Once its step is launched, lets later prompts reuse the whole pages and snapshots that a prefill made."""
        if prefilled:
            self._share(sequence, sequence.cached - sequence.cached % PAGE_TOKENS)
            while self.states and sequence.snapshots:
                length, slot = sequence.snapshots.popitem()
                self.states.release(slot, sequence.tokens[:length], sequence.salt)
        if self.windows:
            self.windows.slide(sequence)

    def free(self, sequence: Sequence) -> None:
        """Takes back all that `sequence` holds, and keeps what it has cached for later prompts."""
        has_overrun = sequence.missing < 0  # it accepted drafts after its end, and its state is past all of its tokens
        if self.states and sequence.slot is not None:
            self.states.release(sequence.slot, [] if has_overrun else sequence.tokens[: sequence.cached], sequence.salt)
        self._share(sequence, min(sequence.cached, len(sequence.tokens)))
        if self.windows:
            self.windows.release(sequence)
        for page in reversed(sequence.pages):
            self.pool.drop(page, keep=page in self.tree)
        sequence.forget_cache()

    def take_copies(self) -> list[Copy]:
        """The copies that admissions have asked for since the last call. They must be made in this order."""
        copies, self._copies = self._copies, []
        return copies

    def _copy(self, kind: CacheKind, source: int, target: int) -> None:
        if source != target:  # they are equal if the source itself was the one to be evicted
            self._copies.append(Copy(kind, source, target))

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * PAGE_TOKENS < tokens:
            if (page := self.pool.take()) in self.tree:
                self.tree.remove(page)
                if self.windows:
                    self.windows.forget(page)
            sequence.pages.append(page)

    def _share(self, sequence: Sequence, length: int) -> None:
        """Enters the first `length` tokens in the tree. A page whose tokens are there already is exchanged."""
        pages = sequence.pages
        for index, page in enumerate(self.tree.insert(sequence.tokens[:length], pages, sequence.salt)):
            if self.windows and (page == pages[index] or index < length // PAGE_TOKENS):
                self.windows.offer(page, sequence.window_pages[index])  # an older partial page may have more tokens
            if page != pages[index]:
                self.pool.drop(pages[index], keep=pages[index] in self.tree)
                pages[index] = self.pool.hold(page)

    def _forks(self, sequence: Sequence) -> set[int]:
        """The lengths from which later prompts are likely to go on, each at the end of a page.

        One is near the prompt's end, for the next turn or another answer. The other is where the prompt parts from an
        earlier one, for a third that starts alike.
        """
        shared = self.tree.match(sequence.tokens[:-1], sequence.salt)[1]
        fork, end = (n - n % PAGE_TOKENS for n in (shared, sequence.prompt_length - _TEMPLATE_SUFFIX_TOKENS))
        return {end, fork if fork >= sequence.cached + _MIN_FORK_SAVING else sequence.cached}
