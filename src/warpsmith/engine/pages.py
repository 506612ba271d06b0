"""Which pages of the cache are free."""

from warpsmith.ops.attention import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """A stack, so that a page is reused before a new one is touched: on the CPU, only those cost memory.

    A page may be released while the device still works on it, since its next owner's work queues behind.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: list[int], tokens: int) -> None:
        """Extend `pages` to hold `tokens`. The caller has seen that enough are free."""
        pages.extend(self._free.pop() for _ in range(pages_for(tokens) - len(pages)))

    def release(self, pages: list[int]) -> None:
        while pages:
            self._free.append(pages.pop())
