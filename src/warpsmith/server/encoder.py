"""Tokenize a conversation without doing its earlier turns again, which would delay every answer of a long chat."""

import re
import threading
from array import array
from collections import OrderedDict

from warpsmith.checkpoint import Tokenizer

_REMEMBERED_CHARACTERS = 2**22


class ChatEncoder:
    """No token spans the start of a special one, so the text is cut in front of each end of a turn."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: OrderedDict[str, array[int]] = OrderedDict()  # the least recently used first
        self._characters = 0
        self._lock = threading.Lock()
        end = tokenizer.special_tokens.get("eos_token", "")
        # Not after a space, which some special tokens swallow.
        self._cut = re.compile(rf"(?<=\S)(?={re.escape(end)})") if end and self._is_boundary(end) else None

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._cut.split(text) if self._cut else [text]:
            ids += self._part(part)
        return self._tokenizer.start_chat(ids)

    def _is_boundary(self, end: str) -> bool:
        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(text, special=False)

        rest = f"{end} two{end}three"
        return len(encode(end)) == 1 and encode("One." + rest) == encode("One.") + encode(rest)

    def _part(self, text: str) -> "array[int]":
        with self._lock:
            if text in self._known:
                self._known.move_to_end(text)
                return self._known[text]
        ids = array("i", self._tokenizer.encode(text, special=False))
        with self._lock:
            if self._known.setdefault(text, ids) is ids:
                self._characters += len(text)
            while self._characters > _REMEMBERED_CHARACTERS:
                self._characters -= len(self._known.popitem(last=False)[0])
        return ids
