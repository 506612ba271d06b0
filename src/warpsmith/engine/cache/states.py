"""Who holds each slot of recurrent state, and which prefixes the others remember.

Keys and values can be cut back to any prefix. A recurrent state cannot, so a prefix is reused only up to a snapshot:
a state that was kept at exactly that length.
"""

from array import array
from collections import OrderedDict

_TOKEN_TYPE = "i"


class StatePool:
    """A slot is held, or idle with a snapshot, or blank. As with pages, work counts as done once it is launched."""

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.max_idle = max_idle  # beyond which one is evicted even if blank slots are left
        self.blank = list(reversed(range(size)))
        self.idle: OrderedDict[tuple[str | None, bytes], int] = OrderedDict()  # by salt and tokens, oldest first

    @property
    def free(self) -> int:
        return len(self.blank) + len(self.idle)

    def match(self, tokens: list[int], salt: str | None = None) -> int:
        """The length of the longest prefix of `tokens` that has a snapshot."""
        found = filter(_key(tokens).startswith, (key for owner, key in self.idle if owner == salt))
        return max(map(len, found), default=0) // array(_TOKEN_TYPE).itemsize

    def take(self) -> int:
        """A slot that holds anything. The caller has seen that one is free."""
        if self.blank and len(self.idle) <= self.max_idle:
            return self.blank.pop()
        return self.idle.popitem(last=False)[1]

    def resume(self, tokens: list[int], salt: str | None = None) -> tuple[int, int]:
        """The slot with the snapshot after `tokens`, and a slot to copy it to. With no tokens, they are the same."""
        if not tokens:
            slot = self.take()
            return slot, slot
        self.idle.move_to_end(key := (salt, _key(tokens)))
        return self.idle[key], self.take()

    def release(self, slot: int, tokens: list[int], salt: str | None = None) -> None:
        """Keep `slot` as the snapshot after `tokens`, unless they are none or have one."""
        key = salt, _key(tokens)
        if not tokens or self.idle.setdefault(key, slot) != slot:
            self.blank.append(slot)
        if tokens:
            self.idle.move_to_end(key)


def _key(tokens: list[int]) -> bytes:
    return array(_TOKEN_TYPE, tokens).tobytes()
