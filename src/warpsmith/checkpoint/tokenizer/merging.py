"""Plain text to ids, as llama.cpp does it. Every kind of vocabulary joins neighbours, the best pair first.

Vocabularies with a list of merges use the `tokenizers` package. SentencePiece's are merged here in Python, since the
package has no way to give two pairs the same score.
"""

import heapq
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import tokenizers
from tokenizers import Regex, pre_tokenizers

from warpsmith.checkpoint.tokenizer.huggingface import JsonVocabulary
from warpsmith.checkpoint.tokenizer.pre_tokenizers import PreTokenizer
from warpsmith.checkpoint.tokenizer.token_bytes import byte_fallback, byte_level, utf8
from warpsmith.errors import ArgumentError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # a token with such a byte can never be made of text


class _Bpe:
    """The package's BPE, for a vocabulary that may lack some bytes, or some symbols that its merges name.

    The package would drop a missing byte and then merge across the gap, and llama.cpp does not. So each missing symbol
    gets a stand-in id while merging, and `respell` then gives the ids to write for it.
    """

    def __init__(
        self,
        ids: Mapping[str, int],
        merges: Sequence[str],
        alphabet: Iterable[str],
        respell: Callable[[str], list[int]],
        pre_tokenizer: pre_tokenizers.PreTokenizer | None = None,
        **options: bool,
    ) -> None:
        vocabulary = {token: index for token, index in ids.items() if not _NOT_UTF8.search(token)}
        unique = dict.fromkeys(itertools.filterfalse(_NOT_UTF8.search, merges))  # a repeat keeps its first rank
        pairs = [merge.partition(" ")[::2] for merge in unique]
        symbols = itertools.chain(alphabet, itertools.chain.from_iterable(pairs), map("".join, pairs))
        missing = set(itertools.filterfalse(vocabulary.__contains__, symbols))
        self._stand_ins = dict(enumerate(missing, max(ids.values(), default=0) + 1))
        vocabulary |= {symbol: index for index, symbol in self._stand_ins.items()}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, **options))
        if pre_tokenizer is not None:
            backend.pre_tokenizer = pre_tokenizer
        self._backend, self._respell = JsonVocabulary(backend), respell

    def encode(self, text: str) -> list[int]:
        ids, stand_ins = self._backend.encode(text, False), self._stand_ins
        if stand_ins.keys().isdisjoint(ids):
            return ids
        return [each for id in ids for each in (self._respell(stand_ins[id]) if id in stand_ins else [id])]


class ByteLevelBpe:
    prefix = ""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str], pre_tokenizer: PreTokenizer) -> None:
        self._ids, self._merges, self._pre_tokenizer = ids, merges, pre_tokenizer

    def encode(self, text: str) -> list[int]:
        return self._bpe.encode(text)

    def token_bytes(self, token: str) -> bytes:
        return byte_level(token)

    def characters(self, token: str) -> list[int]:
        """The ids of a token's text, with nothing joined."""
        return [self._ids[character] for character in token if character in self._ids]

    @cached_property
    def _bpe(self) -> _Bpe:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self._pre_tokenizer.patterns]
        steps = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        alphabet, ignore_merges = pre_tokenizers.ByteLevel.alphabet(), self._pre_tokenizer.ignore_merges
        return _Bpe(self._ids, self._merges, alphabet, self.characters, steps, ignore_merges=ignore_merges)


class _Pieces:
    """A vocabulary in SentencePiece's spelling: a space is U+2581, and an unknown character is written as its bytes."""

    prefix = ""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids

    def token_bytes(self, token: str) -> bytes:
        return byte_fallback(token) or utf8(token.replace(_SPACE, " "))

    def characters(self, token: str) -> list[int]:
        """The ids of a token's text, with nothing joined."""
        return [each for character in token for each in self._tokens(character)]

    def _tokens(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        spelled = [symbol] if byte_fallback(symbol) else [_BYTE_TOKENS[byte] for byte in symbol.encode()]
        try:
            return [self._ids[token] for token in spelled]
        except KeyError as error:
            raise ArgumentError(f"text has {symbol!r}, for which this model has no token") from error


class SentencePiece(_Pieces):
    def __init__(self, ids: Mapping[str, int], ranks: Mapping[str, float], *, space_first: bool) -> None:
        super().__init__(ids)
        self.prefix, self._ranks = " " if space_first else "", ranks

    def encode(self, text: str) -> list[int]:
        symbols = merge((self.prefix + text).replace(" ", _SPACE), lambda left, right: self._ranks.get(left + right))
        return [token for symbol in symbols for token in self._tokens(symbol)]


class GemmaBpe(_Pieces):
    """Gemma 4's vocabulary: SentencePiece's symbols, joined by a list of merges and never across the end of a line."""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str]) -> None:
        super().__init__(ids)
        self._merges = merges

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for run in re.findall(r"[^\n]+|\n+", text.replace(" ", _SPACE)):
            ids += [self._ids[run]] if run.startswith("\n") and run in self._ids else self._bpe.encode(run)
        return ids

    @cached_property
    def _bpe(self) -> _Bpe:
        return _Bpe(self._ids, self._merges, _BYTE_TOKENS, self._tokens, byte_fallback=True)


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
