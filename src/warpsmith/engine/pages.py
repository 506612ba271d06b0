"""Who holds each page of the cache, and which one to give out next."""

from collections import OrderedDict

from warpsmith.engine.prefixes import PrefixTree
from warpsmith.ops.attention import PAGE_TOKENS

_MIN_PREFIX = 8  # fewer tokens than this are not worth copying a page for


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A page is held by sequences, or idle with a prefix that may be asked for again, or blank.

    A page in the tree is never written. Whoever holds it holds its ancestors too and lets go of them after it, so
    the page that has been idle longest is always a leaf.

    Work counts as done once it is launched: whatever reads or overwrites a page later queues behind it.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.max_idle = max_idle  # beyond which one is evicted even if blank pages are left
        self.copies: list[tuple[int, int]] = []  # (from, to): the device must make them, in order, before other work
        self._blank = list(reversed(range(size)))  # a stack: on the CPU, a page costs memory only once it is touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * size
        self._tree = PrefixTree()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, tokens: list[int], salt: str | None = None) -> int:
        """The length of the longest prefix of `tokens` that is cached."""
        return self._tree.match(tokens, salt)[1]

    def already_held(self, tokens: list[int], salt: str | None = None) -> int:
        """How many pages `reuse` would share with other sequences, and so not take from the free ones."""
        found, length = self._tree.match(tokens, salt)
        return sum(self._holders[page] > 0 for page in found[: length // PAGE_TOKENS])

    def reuse(self, pages: list[int], tokens: list[int], salt: str | None = None) -> int:
        """Start the empty `pages` with the longest prefix of `tokens` that is cached, and return its length.

        Whole pages are shared. One that matches in part is copied, since the rest of it will be written.
        """
        found, length = self._tree.match(tokens, salt)
        if length < _MIN_PREFIX:
            return 0
        pages.extend(map(self._hold, found[: length // PAGE_TOKENS]))
        self.grow(pages, length)
        if pages[-1] != found[-1]:  # they are equal also if that very page was the one to be evicted
            self.copies.append((found[-1], pages[-1]))
        return length

    def grow(self, pages: list[int], tokens: int) -> None:
        """Extend `pages` to hold `tokens`. The caller has seen that enough are free."""
        while len(pages) * PAGE_TOKENS < tokens:
            if self._blank and len(self._idle) <= self.max_idle:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                self._tree.remove(page)
            pages.append(self._hold(page))

    def share(self, pages: list[int], tokens: list[int], salt: str | None = None) -> None:
        """Offer the `tokens` that `pages` start with for reuse. A page that has an older twin is exchanged for it."""
        for index, page in enumerate(self._tree.insert(tokens, pages, salt)):
            if page != pages[index]:
                self._drop(pages[index])
                pages[index] = self._hold(page)

    def release(self, pages: list[int]) -> None:
        while pages:
            self._drop(pages.pop())

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            if page in self._tree:
                self._idle[page] = None
            else:
                self._blank.append(page)
