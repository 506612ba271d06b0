"""The pages of sliding-window layers, which a sequence gives back once they have left its window.

These layers have a pool and a page table of their own. A page of the radix tree may have a companion in this pool that
holds the same tokens, and a prefix can be reused if the pages of its last window all have one.
"""

from collections.abc import Iterable

from warpsmith.engine.cache.pages import PagePool
from warpsmith.engine.sequence import Chunk, Sequence
from warpsmith.ops.batch import PAGE_TOKENS, pages_for

NO_PAGE = -1  # in a page table, for a page that has left the window


def max_window_pages(window: int) -> int:
    """The most pages that a sequence holds, if a step gives it fewer new tokens than fill a page."""
    return pages_for(window) + 2


class WindowCache:
    def __init__(self, pool: PagePool, window: int) -> None:
        self.pool = pool
        self.window = window
        self._max_held = max_window_pages(window)
        self._companions: dict[int, int] = {}  # by page of the tree
        self._owners: dict[int, int] = {}  # the reverse

    def spare(self, page_counts: Iterable[int], scheduled: Iterable[Chunk] = ()) -> int:
        """The pages that are left when sequences of so many pages each have a full window, and chunks their extra."""
        held = sum(min(count, self._max_held) for count in page_counts)
        return self.pool.size - held - sum(self.extra(sequence, span.length) for sequence, span in scheduled)

    def extra(self, sequence: Sequence, tokens: int) -> int:
        """The pages beyond a full window that `sequence` needs during a step of so many `tokens`."""
        return min(tokens // PAGE_TOKENS, max(len(sequence.pages) - self._max_held, 0))

    def match(self, pages: list[int], length: int) -> int:
        """The longest prefix, of the `length` tokens that these tree pages hold, whose last window is cached."""
        while missing := [index for index in self._visible(length) if pages[index] not in self._companions]:
            length = missing[0] * PAGE_TOKENS
        return length

    def resume(self, sequence: Sequence, pages: list[int]) -> tuple[int, int] | None:
        """Gives `sequence` the window before its first new token. Returns any copy that a partial last page needs."""
        visible, whole = self._visible(sequence.cached), sequence.cached // PAGE_TOKENS
        found = [self._companions[pages[index]] for index in visible]
        sequence.window_pages = [NO_PAGE] * visible.start + list(map(self.pool.hold, found[: whole - visible.start]))
        self.grow(sequence)
        return (found[-1], sequence.window_pages[-1]) if visible.stop > whole else None

    def grow(self, sequence: Sequence) -> None:
        while len(sequence.window_pages) < pages_for(sequence.reach):
            page = self.pool.take()
            if page in self._owners:
                del self._companions[self._owners.pop(page)]
            sequence.window_pages.append(page)

    def offer(self, page: int, companion: int) -> None:
        """Records that `companion` holds the tokens of the tree's `page`, unless another does."""
        if companion != NO_PAGE and page not in self._companions and companion not in self._owners:
            self._companions[page], self._owners[companion] = companion, page

    def forget(self, page: int) -> None:
        """For a page that has left the tree."""
        if page in self._companions:
            del self._owners[companion := self._companions.pop(page)]
            self.pool.discard(companion)

    def slide(self, sequence: Sequence) -> None:
        """Takes back the pages that no later token of `sequence` sees.

        They stay cached. Those that a later prompt is unlikely to resume from are evicted first, or one long prompt
        would flush the windows of all other chats.
        """
        pages, index = sequence.window_pages, self._visible(sequence.cached).start - 1
        while index >= 0 and pages[index] != NO_PAGE:
            useful = any(index in self._visible(length) or index == length // PAGE_TOKENS for length in sequence.forks)
            useful |= index * PAGE_TOKENS + self.window >= sequence.prompt_length - PAGE_TOKENS
            self.pool.drop(pages[index], keep=pages[index] in self._owners, evict_first=not useful)
            pages[index] = NO_PAGE
            index -= 1

    def release(self, sequence: Sequence) -> None:
        while sequence.window_pages:
            if (page := sequence.window_pages.pop()) != NO_PAGE:
                self.pool.drop(page, keep=page in self._owners)

    def _visible(self, length: int) -> range:
        """The pages of a prefix of `length` tokens that the token after it attends to."""
        return range(max(length + 1 - self.window, 0) // PAGE_TOKENS, pages_for(length))
