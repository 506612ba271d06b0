"""Decides what the next step runs, and has the cache make room for it. Nothing here touches a tensor."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from warpsmith.engine.cache import CacheManager, Copy
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.sequence import Chunk, Sequence
from warpsmith.engine.speculate.policy import Policy, Round
from warpsmith.ops.draft import Outcome


class Step(NamedTuple):
    decodes: list[Sequence]  # each runs its last token, which may still be on the device
    prefills: list[Chunk]  # each runs any number of tokens that the host has
    copies: list[Copy]
    round: Round | None = None  # the drafts that follow those last tokens, if there are any; then there is no prefill


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence is preempted, and is recomputed later.

    The cache holds any one sequence whole, so the oldest always makes progress.
    """

    def __init__(self, cache: CacheManager, config: EngineConfig, policy: Policy) -> None:
        self.cache, self.config, self.policy = cache, config, policy
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue that anyone can leave at once
        self.running: list[Sequence] = []  # oldest first

    def schedule(self, ahead: bool = False) -> Step | None:
        """A token for every sequence that is decoding, and chunks of prompts for the rest of the token budget.

        It is `ahead` if the previous step's tokens are still to come. They may end sequences and so free pages, so
        nobody is preempted then.
        """
        while not self.cache.can_decode(self.running):
            if ahead:
                return None
            self._preempt_youngest()
        decodes = [sequence for sequence in self.running if sequence.missing <= 1 and not sequence.is_on_last_token]
        for sequence in decodes:
            self.cache.allocate(sequence, 1)

        prefills: list[Chunk] = []
        unfinished = [sequence for sequence in reversed(self.running) if sequence.missing > 1]
        while (room := self._room(decodes, prefills)) > 0 and (unfinished or self._can_admit(prefills)):
            sequence = unfinished.pop() if unfinished else self._admit()
            if sequence.missing == 1 and self._room([*decodes, sequence], prefills) >= 0:
                self.cache.allocate(sequence, 1)  # all the rest was cached
                decodes.append(sequence)
            else:
                tokens = min(room, self.cache.max_chunk(sequence, self.running, prefills))
                prefills.append((sequence, self.cache.allocate(sequence, tokens)))
        if not (decodes or prefills):
            return None
        return Step(decodes, prefills, self.cache.take_copies(), None if prefills else self._speculate(decodes))

    def commit(self, step: Step) -> None:
        """To be called once `step` is launched."""
        for sequence in step.decodes:
            self.cache.commit(sequence, prefilled=False)
        for sequence, _ in step.prefills:
            self.cache.commit(sequence, prefilled=True)

    def settle(self, sequence: Sequence, round: Round, outcome: Outcome) -> None:
        """To be called once the host has read what `round` gave a sequence."""
        self.cache.settle(sequence, round.plans[sequence].drafts, len(outcome.tokens) - 1)
        self.policy.observe(sequence, outcome)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.cache.free(sequence)

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Forgets the cache, whatever state this was left in, and lets `sequences` wait to be recomputed."""
        self.cache.reset()
        self.running, self.waiting = [], OrderedDict.fromkeys(sequences)
        for sequence in self.waiting:
            sequence.forget_cache()

    def _speculate(self, decodes: list[Sequence]) -> Round | None:
        """Drafts get only the pages that are free."""
        round = self.policy.plan(decodes)
        if round is None or not self.cache.can_decode(self.running, round.shape.depth):
            return None
        for sequence, plan in round.plans.items():
            self.cache.reserve(sequence, plan.drafts)
        return round

    def _room(self, decodes: list[Sequence], prefills: list[Chunk]) -> int:
        """The tokens that the budget has left for prompts. However many decode, prompts get a quarter of it."""
        config = self.config
        if not (self.waiting or any(sequence.missing > 0 for sequence in self.running)):
            return 0
        streaming = any(sequence.streaming for sequence in decodes)
        if streaming and config.prefill_buckets and len(prefills) >= config.bucket_prompts:
            return 0  # with one more, the pass would have no graph
        budget = config.streaming_budget if streaming else config.token_budget
        return max(budget - config.mixed_rows(len(decodes)), budget // 4, 1) - sum(span.length for _, span in prefills)

    def _can_admit(self, prefills: list[Chunk]) -> bool:
        if not self.waiting or len(self.running) >= self.config.max_sequences:
            return False
        return self.cache.can_admit(next(iter(self.waiting)), self.running, prefills)

    def _admit(self) -> Sequence:
        """A request is admitted only when the step has room for it, so it finds all that earlier steps have cached."""
        sequence = self.waiting.popitem(last=False)[0]
        self.cache.admit(sequence)
        if sequence.reused is None:
            sequence.reused = sequence.cached
        self.running.append(sequence)
        return sequence

    def _preempt_youngest(self) -> None:
        self.waiting[youngest := self.running.pop()] = None
        self.waiting.move_to_end(youngest, last=False)
        self.cache.free(youngest)
