"""Plain text to ids, as llama.cpp does it. All kinds of vocabulary join neighbours, the best pair first.

The `tokenizers` package joins by another rule where SentencePiece scores tie, and where a byte has no token.
"""

import functools
import heapq
import re
from collections.abc import Callable, Mapping, Sequence

from tokenizers import Regex, pre_tokenizers

from warpsmith.checkpoint.tokenizer.pre_tokenizers import PreTokenizer
from warpsmith.checkpoint.tokenizer.token_bytes import byte_fallback, byte_level, utf8
from warpsmith.errors import ArgumentError

REMEMBERED_WORDS = 2**16

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join characters while any two neighbours have a rank: the lowest first, and of equals the leftmost."""
    symbols = list(text)  # each is kept where it starts; the places that it has swallowed are empty
    before = list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        if left < 0 or (right := left + len(symbols[left])) == len(text):
            return
        if (value := rank(symbols[left], symbols[right])) is not None:
            heapq.heappush(queue, (value, left, right + len(symbols[right])))

    for start in range(len(text)):
        offer(start)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if left < right < end and right + len(symbols[right]) == end:  # else one of the two has changed since
            symbols[left], symbols[right], before[end] = text[left:end], "", left
            offer(before[left])
            offer(left)
    return [symbol for symbol in symbols if symbol]


def _ranks_of(merges: Sequence[str]) -> dict[str, int]:
    return dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))  # a repeat keeps its first


class BytePairs:
    prefix = ""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str], words: PreTokenizer) -> None:
        self._ids, self._whole = ids, words.whole
        self._ranks = _ranks_of(merges)
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._cut = pre_tokenizers.Sequence([*steps, to_bytes]).pre_tokenize_str
        self._encode_word = functools.lru_cache(REMEMBERED_WORDS)(self._merge_word)

    def encode(self, text: str) -> list[int]:
        return [token for word, _ in self._cut(text) for token in self._encode_word(word)]

    def token_bytes(self, token: str) -> bytes:
        return byte_level(token)

    def characters(self, token: str) -> list[int]:
        """A token's text, with nothing joined."""
        return [self._ids[character] for character in token if character in self._ids]

    def _merge_word(self, word: str) -> list[int]:
        ids = self._ids
        if self._whole and word in ids:
            return [ids[word]]
        symbols = merge(word, lambda left, right: self._ranks.get(f"{left} {right}"))
        return [ids[part] for symbol in symbols for part in ([symbol] if symbol in ids else symbol) if part in ids]


class SentencePieces:
    def __init__(self, ids: Mapping[str, int], ranks: Mapping[str, float], *, space_first: bool) -> None:
        self.prefix = " " if space_first else ""
        self._ids, self._ranks = ids, ranks

    def encode(self, text: str) -> list[int]:
        symbols = self._symbols((self.prefix + text).replace(" ", _SPACE))
        return [token for symbol in symbols for token in self._tokens(symbol)]

    def token_bytes(self, token: str) -> bytes:
        return byte_fallback(token) or utf8(token.replace(_SPACE, " "))

    def characters(self, token: str) -> list[int]:
        return [each for character in token for each in self._tokens(character)]

    def _symbols(self, text: str) -> list[str]:
        return merge(text, lambda left, right: self._ranks.get(left + right))

    def _tokens(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        try:
            return [self._ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError as error:
            raise ArgumentError(f"text has {symbol!r}, for which this model has no token") from error


class PiecePairs(SentencePieces):
    """Gemma 4's: SentencePiece's symbols, joined by a list of merges, and never across the end of a line."""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str]) -> None:
        super().__init__(ids, _ranks_of(merges), space_first=False)

    def _symbols(self, text: str) -> list[str]:
        return [symbol for run in re.findall(r"[^\n]+|\n+", text) for symbol in self._merge_run(run)]

    def _merge_run(self, run: str) -> list[str]:
        if run.startswith("\n") and run in self._ids:
            return [run]
        return merge(run, lambda left, right: self._ranks.get(f"{left} {right}"))
