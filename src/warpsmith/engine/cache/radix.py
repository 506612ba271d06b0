"""Which tokens the pages of the cache hold, as a tree with a page at each node.

Keys and values depend on every token before them, so a page is known by its whole path from the root. Tokens are
compared and never hashed. Siblings are kept sorted, which puts the one that agrees longest with any tokens next to
where those would go. Each cache salt has a tree of its own.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from warpsmith.ops.batch import PAGE_TOKENS

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    page: int
    salt: str | None
    tokens: list[int]  # only a leaf has fewer than a page holds
    siblings: list["Node"] = field(repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)


class RadixTree:
    def __init__(self) -> None:
        self._roots: dict[str | None, list[Node]] = {}
        self._nodes: dict[int, Node] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._nodes

    def match(self, tokens: list[int], salt: str | None = None) -> tuple[list[int], int]:
        """The pages that hold the longest known prefix of `tokens`, and its length. It may end inside the last."""
        pages, length, siblings = [], 0, self._roots.get(salt, [])
        for piece in _pieces(tokens):
            node, agreed = _closest(siblings, piece)
            if node is None:
                break
            pages.append(node.page)
            length += agreed
            if agreed < PAGE_TOKENS:
                break
            siblings = node.children
        return pages, length

    def insert(self, tokens: list[int], pages: list[int], salt: str | None = None) -> list[int]:
        """Record that `pages` hold `tokens`. Returns the pages that stand for them: older ones, if there are such."""
        path, siblings = [], self._roots.setdefault(salt, []) if tokens and pages else []
        for piece, page in zip(_pieces(tokens), pages, strict=False):
            node, agreed = _closest(siblings, piece)
            if node is None or agreed < len(piece):
                node = self._nodes[page] = Node(page, salt, piece, siblings)
                siblings.insert(bisect_left(siblings, piece, key=_TOKENS), node)
            path.append(node.page)
            siblings = node.children
        return path

    def remove(self, page: int) -> None:
        node = self._nodes.pop(page)
        assert not node.children, "only a leaf may go"
        del node.siblings[bisect_left(node.siblings, node.tokens, key=_TOKENS)]
        if not self._roots[node.salt]:
            del self._roots[node.salt]


def _pieces(tokens: list[int]) -> Iterator[list[int]]:
    return (tokens[start : start + PAGE_TOKENS] for start in range(0, len(tokens), PAGE_TOKENS))


def _closest(siblings: list[Node], piece: list[int]) -> tuple[Node | None, int]:
    """The sibling that agrees longest with `piece`, if any does at all, and for how many tokens."""
    place = bisect_left(siblings, piece, key=_TOKENS)
    if place < len(siblings) and siblings[place].tokens == piece:
        return siblings[place], len(piece)
    best, longest = None, 0
    for node in siblings[max(place - 1, 0) : place + 1]:
        pairs = list(zip(node.tokens, piece, strict=False))
        agreed = next((index for index, (held, wanted) in enumerate(pairs) if held != wanted), len(pairs))
        if agreed > longest:
            best, longest = node, agreed
    return best, longest
