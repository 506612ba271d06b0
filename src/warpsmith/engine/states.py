"""Who holds each slot of recurrent state, and which prefixes the others remember.

Keys and values can be cut back to any prefix. A recurrent state cannot, so a prefix is reused only up to a snapshot:
a state that was kept at exactly that length.
"""

from array import array
from collections import OrderedDict

from warpsmith.ops.attention import PAGE_TOKENS

# A chat template ends a prompt with a few tokens, such as an opening <think>, that the next turn's prompt leaves out.
_FICKLE_TOKENS = 8
_MIN_SAVING = 2 * PAGE_TOKENS  # a fork that lies nearer than this to a snapshot gets none of its own
_TOKEN_TYPE = "i"


def snapshot_lengths(cached: int, shared: int, prompt: int) -> set[int]:
    """Where a prefill that starts at `cached` should leave snapshots, given that another began with `shared` tokens.

    One is near the prompt's end, for the next turn or another answer. One is at the fork, for a third prompt that
    starts alike. Both are at the end of a page, where the kernels have the state in hand.
    """
    fork, end = (length - length % PAGE_TOKENS for length in (shared, prompt - _FICKLE_TOKENS))
    return {length for length, least in ((fork, _MIN_SAVING), (end, 1)) if length >= cached + least}


class StatePool:
    """A slot is held, or idle with a snapshot, or blank. As with pages, work counts as done once it is launched."""

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.max_idle = max_idle  # beyond which one is evicted even if blank slots are left
        self.copies: list[tuple[int, int]] = []  # (from, to): the device must make them, in order, before other work
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[tuple[str | None, bytes], int] = (
            OrderedDict()
        )  # by salt and tokens, least recently used first

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, tokens: list[int], salt: str | None = None) -> int:
        """The length of the longest prefix of `tokens` that has a snapshot."""
        found = filter(_key(tokens).startswith, (key for owner, key in self._idle if owner == salt))
        return max(map(len, found), default=0) // array(_TOKEN_TYPE).itemsize

    def take(self) -> int:
        """A slot that holds anything. The caller has seen that one is free."""
        if self._blank and len(self._idle) <= self.max_idle:
            return self._blank.pop()
        return self._idle.popitem(last=False)[1]

    def resume(self, tokens: list[int], salt: str | None = None) -> int:
        """A slot with the state after `tokens`, which have a snapshot or are none."""
        if not tokens:
            return self.take()
        self._idle.move_to_end(key := (salt, _key(tokens)))
        snapshot, slot = self._idle[key], self.take()
        if slot != snapshot:  # they are equal if no other was free
            self.copies.append((snapshot, slot))
        return slot

    def release(self, slot: int, tokens: list[int], salt: str | None = None) -> None:
        """Keep `slot` as the snapshot after `tokens`, unless they are none or have one."""
        key = salt, _key(tokens)
        if not tokens or self._idle.setdefault(key, slot) != slot:
            self._blank.append(slot)
        if tokens:
            self._idle.move_to_end(key)


def _key(tokens: list[int]) -> bytes:
    return array(_TOKEN_TYPE, tokens).tobytes()
