"""Tokenize a conversation without doing its earlier turns again, which would delay every answer of a long chat."""

import hashlib
import itertools
import re
import threading
from array import array
from collections import OrderedDict

from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.tokenizer.markup import is_markup, shadow_of, sliced
from warpsmith.errors import PromptTooLongError

_CACHE_BYTES = 2**23
_ENTRY_BYTES = 256  # beside its ids


class ChatEncoder:
    """A cache of tokenized turns. The text is cut before each end-of-turn token, since no token can span that."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()  # the least recently used first
        self._bytes = 0
        self._lock = threading.Lock()
        self._end = end = tokenizer.special_tokens.get("eos_token", "")
        # Not after a space, which some special tokens swallow.
        self._cut = re.compile(rf"{re.escape(end)}(?<=\S{re.escape(end)})") if end and self._is_boundary(end) else None

    def encode(self, text: str, context: int, salt: str | None = None) -> list[int]:
        """The ids of a rendered conversation. Timing shows what is cached, so each salt has its own entries."""
        ends = (match.start() for match in self._cut.finditer(text)) if self._cut else ()
        cuts = [0, *(at for at in ends if is_markup(text, self._end, at)), len(text)]
        ids: list[int] = []
        for start, end in itertools.pairwise(cuts):
            if len(ids) > context:
                raise PromptTooLongError(f"over {len(ids)} tokens", context)
            ids += self._part(sliced(text, slice(start, end)), context, salt)
        return self._tokenizer.start_chat(ids)

    def _is_boundary(self, end: str) -> bool:
        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(text, special=False)

        rest = f"{end} two{end}three"
        return len(encode(end)) == 1 and encode("One." + rest) == encode("One.") + encode(rest)

    def _part(self, text: str, context: int, salt: str | None) -> "array[int]":
        digest = hashlib.sha256(ascii(salt).encode())
        for each in (text, shadow_of(text)):
            digest.update(each.encode("utf-8", "surrogatepass"))
        key = digest.digest()
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        ids = array("i", self._tokenizer.encode_rendered(text, context))
        with self._lock:
            if self._known.setdefault(key, ids) is ids:
                self._bytes += _size(ids)
            while self._bytes > _CACHE_BYTES:
                self._bytes -= _size(self._known.popitem(last=False)[1])
        return ids


def _size(ids: "array[int]") -> int:
    return len(ids) * ids.itemsize + _ENTRY_BYTES
