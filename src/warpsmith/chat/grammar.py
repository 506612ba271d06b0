"""Constrained output. llguidance compiles a grammar against the vocabulary, and gives the mask after each token."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import cast

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from warpsmith.chat.formats.lark import LIMITS, reason_in
from warpsmith.checkpoint import ModelSpec, Tokenizer
from warpsmith.engine.constraint import Constraint
from warpsmith.errors import ArgumentError

_CACHED_GRAMMARS = 32
_STACK_BYTES = 2**27  # llguidance takes about 6 KB for each object of a schema, and an overflow would end the process
# Sets of tokens that a mask can allow at once: llguidance's own for JSON, less the character that begins a tag.
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^<"\\\x00-\x1F\x7F]{count}' for count in ("{1,10}", "{1,30}", "+"))]

_stack_size_lock = threading.Lock()  # the size of new threads' stacks is a setting of the whole process


class Grammar(Constraint):
    """Holds one answer to a grammar. The matcher follows whatever answer it is asked about, backing up if it must."""

    def __init__(self, new_matcher: Callable[[], LLMatcher]) -> None:
        self._new_matcher = new_matcher
        self._consumed: list[int] = []
        self._dead_end: tuple[list[int], str] | None = None  # the answer after which the matcher failed, and why

    @cached_property
    def _matcher(self) -> LLMatcher:
        """A copy can take megabytes, so an answer that is still waiting has none."""
        return self._new_matcher()

    def restrict(self, answer: list[int], allowed: np.ndarray) -> None:
        if self._matcher.is_error() and not self.error_in(answer):  # it failed on a draft, and cannot back up from that
            self._consumed, self._dead_end = [], None
            self._matcher = self._new_matcher()
        if not self._seek(answer):
            return  # it follows a draft that is not allowed, so nobody reads what is drawn
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: len(allowed)]
        allowed[: len(mask)] &= mask
        if self._matcher.is_error() and not self._dead_end:
            self._dead_end = answer.copy(), reason_in(self._matcher.get_error())

    def error_in(self, answer: list[int]) -> str | None:
        if (dead_end := self._dead_end) is None or answer[: len(dead_end[0])] != dead_end[0]:
            return None
        return f"the schema or regex cannot be enforced further: {dead_end[1]}"

    def _seek(self, answer: list[int]) -> bool:
        matcher, consumed = self._matcher, self._consumed
        self._consumed = [-1]  # so that after an interrupt, the next call starts afresh
        kept = min(len(consumed), len(answer))
        while consumed[:kept] != answer[:kept]:
            kept -= 1
        if kept < len(consumed):
            matcher.rollback(len(consumed) - kept) if kept else matcher.reset()
            # llguidance keeps its latest mask through a rollback, and may give it again on another path. This drops it.
            matcher.compute_bitmask()
        kept += matcher.try_consume_tokens(answer[kept:])
        self._consumed = answer[:kept]
        return kept == len(answer) or matcher.is_error()


class Grammars:
    """Compiles grammars for one model, and keeps the latest. Threads may share it, and run while it compiles."""

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, controls: Collection[int]) -> None:
        self._tokenizer, self._spec, self._controls = tokenizer, spec, controls
        self._vocabulary: LLTokenizer | None = None
        self._known: OrderedDict[bytes, LLMatcher] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    def vocabulary(self) -> LLTokenizer:
        """The first call takes seconds for a large vocabulary."""
        with self._lock:
            if self._vocabulary is None:
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._spec, self._controls))
                self._vocabulary = LLTokenizer(wrapper, eos_token=sorted(self._spec.end_tokens), slices=_SLICES)
            return self._vocabulary

    def compile(self, key: object, source: Callable[[], str]) -> Grammar:
        """`key` stands for the grammar by its `repr`. Timing shows what is cached, so it includes the cache salt."""
        digest = hashlib.sha256(ascii(key).encode()).digest()
        with self._lock:
            matcher = self._known.get(digest)
        if matcher is None:
            matcher = _on_a_deep_stack(lambda: self._matcher(source()))
        with self._lock:
            self._known[digest] = matcher
            self._known.move_to_end(digest)
            if len(self._known) > _CACHED_GRAMMARS:
                self._known.popitem(last=False)
        return Grammar(partial(self._copy, matcher))

    def _copy(self, matcher: LLMatcher) -> LLMatcher:
        with self._lock:
            return matcher.deep_copy()

    def _matcher(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), source, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # a grammar that cannot even begin is refused before it runs
        if matcher.is_error():
            raise ArgumentError(f"the schema or regex cannot be enforced: {reason_in(matcher.get_error())}")
        return matcher


def _on_a_deep_stack(work: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


class _Vocabulary:
    """A tokenizer as `TokenizerWrapper` takes it. Special tokens are no part of any text, and a grammar names them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, controls: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(spec.end_tokens)
        self.tokens = [tokenizer.vocabulary.token_bytes(token, False) for token in range(spec.vocabulary)]
        self.special_token_ids = sorted({*controls, *spec.end_tokens})
        for token in self.special_token_ids:
            self.tokens[token] = b"<%d>" % token

    def __call__(self, text: object) -> list[int]:
        return self._tokenizer.encode(cast(str, text), special=False)
