"""A pool of reference-counted pages."""

from collections import OrderedDict


class PagePool:
    """A page is held by sequences, or idle with contents that may be asked for again, or blank."""

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.max_idle = max_idle  # beyond which an idle page is evicted even if blank ones are left
        self.blank = list(reversed(range(size)))  # a stack: on the CPU, a page costs memory only once it is touched
        self.idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted is first
        self.ref_counts = [0] * size

    @property
    def free(self) -> int:
        return len(self.blank) + len(self.idle)

    def take(self) -> int:
        """Holds a free page, which the caller has seen to exist. If it was idle, the caller forgets its contents."""
        if self.blank and len(self.idle) <= self.max_idle:
            return self.hold(self.blank.pop())
        return self.hold(next(iter(self.idle)))

    def hold(self, page: int) -> int:
        self.idle.pop(page, None)
        self.ref_counts[page] += 1
        return page

    def drop(self, page: int, keep: bool, evict_first: bool = False) -> None:
        """Lets go of `page`. With no other holder it becomes idle if `keep` is set, and otherwise blank."""
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        if keep:
            self.idle[page] = None
            self.idle.move_to_end(page, last=not evict_first)
        else:
            self.blank.append(page)

    def discard(self, page: int) -> None:
        """Makes `page` blank if it is idle."""
        if page in self.idle:
            del self.idle[page]
            self.blank.append(page)
