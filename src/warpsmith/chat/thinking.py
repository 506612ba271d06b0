"""The thinking budget: once reasoning has had its tokens, the model is made to close it."""

import codecs
from collections.abc import Mapping

import numpy as np

from warpsmith.chat.formats import Reasoning
from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.tokenizer.markup import with_markers
from warpsmith.engine.constraint import Constraint, bitmask, narrow

_GRACE_TOKENS = 64  # past the budget, in which a character or an opening marker ends and the closing is written
_CONTROL = "\0"  # sets a control token apart from its spelling in ordinary tokens


class ThinkingBudget(Constraint):
    def __init__(
        self, budget: int, reasoning: Reasoning, is_open: bool, tokenizer: Tokenizer, controls: Mapping[int, str]
    ) -> None:
        """`is_open` says that the prompt has opened the reasoning."""
        self._budget, self._tokenizer, self._controls = budget, tokenizer, controls
        self._opener = "" if is_open else self._marked(reasoning.opener)
        self._closer = self._marked(reasoning.closer)
        self._endings = [tokenizer.encode_rendered(with_markers(end, controls.values())) for end in reasoning.endings]
        self._spent: tuple[list[int], bytes] = [], b""  # the budget's tokens, and their bytes

    def restrict(self, answer: list[int], allowed: np.ndarray) -> None:
        if not self._budget <= len(answer) < self._budget + _GRACE_TOKENS or (start := self._cut(answer)) is None:
            return
        written = answer[start:]
        begun = [ending[len(written) :] for ending in self._endings if ending[: len(written)] == written]
        narrow(allowed, bitmask([rest[0] for rest in begun if rest], len(allowed)))

    def _cut(self, answer: list[int]) -> int | None:
        """The first length from the budget on at which the answer is in its reasoning, and between characters."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        if (spent := answer[: self._budget]) != self._spent[0]:
            self._spent = spent, b"".join(map(self._bytes, spent))
        text = decoder.decode(self._spent[1])
        for length in range(self._budget, len(answer) + 1):
            if self._closer in text:
                break
            if text.lstrip().startswith(self._opener) and not decoder.getstate()[0]:
                return length
            text += decoder.decode(b"".join(map(self._bytes, answer[length : length + 1])))
        return None

    def _bytes(self, token: int) -> bytes:
        control = self._controls.get(token)
        return (_CONTROL + control).encode() if control else self._tokenizer.token_bytes(token, False)

    def _marked(self, text: str) -> str:
        for control in self._controls.values():
            text = text.replace(control, _CONTROL + control)
        return text
