"""Chooses each round: how deep it goes, zero included, and which drafter serves each sequence.

It takes the round with the most tokens expected for its cost. All that it knows is the batch, the table of costs and
what each request has accepted, so the same requests always get the same rounds.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from warpsmith.engine.config import EngineConfig
from warpsmith.engine.sequence import Sequence
from warpsmith.engine.speculate.acceptance import Acceptance
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.engine.speculate.lookup import Lookup
from warpsmith.engine.speculate.options import Speculation
from warpsmith.ops.batch import MAX_DRAFTS
from warpsmith.ops.draft import GUESS_TOKENS, Outcome, Plan

_MODEL_PRIOR = 0.75  # the acceptance of a head or a draft model, before a request has tried it
_MIN_GAIN = 1.05  # that a round must promise, since its cost is only an estimate
_PROBE_SHARE = 0.005  # of the time, for trying a model again that has stopped paying


class Shape(NamedTuple):
    """What a round's graph depends on, beside the batch size."""

    depth: int  # the most drafts that a sequence has
    model_steps: int  # the most of them that come from the head or the draft model


class Round(NamedTuple):
    shape: Shape
    plans: dict[Sequence, Plan]


class Odds(NamedTuple):
    """A sequence's prospects. Entry i of a list is the chance that its drafts are all accepted up to number i."""

    model: list[float]
    guess: list[float]
    on_track: float  # the chance that the guess has the tokens in flight right too; if not, it goes unused

    def choose(self, shape: Shape, threshold: float) -> tuple[int, int]:
        """How many drafts of the model, and how many of the lookup, have a chance above `threshold`."""
        model = [chance for chance in self.model[: shape.model_steps] if chance > threshold]
        guess = [chance for chance in self.guess[: shape.depth] if chance > threshold]
        return len(model), len(guess) if sum(guess) > sum(model) else 0

    def expected(self, model: int, guess: int) -> tuple[float, float]:
        """The drafts that are verified, and those that are accepted."""
        share = self.on_track if guess else 0.0
        accepted = share * sum(self.guess[:guess]) + (1 - share) * sum(self.model[:model])
        return share * guess + (1 - share) * model, accepted


@dataclass
class _History:
    lookup: Lookup | None
    model: Acceptance = field(default_factory=lambda: Acceptance(_MODEL_PRIOR))
    idle_steps: int = 0  # since the model last drafted


def round_shapes(options: Speculation, config: EngineConfig, has_model: bool, sequences: int) -> list[Shape]:
    """The rounds that a batch of this size may run. They are few where each has a graph."""
    deepest = min(config.round_rows // config.decode_rows(sequences) - 1, MAX_DRAFTS)
    if options.mode == "off":
        depths = []
    elif pinned := options.drafts:
        depths = [(min(pinned, deepest), min(pinned, deepest) * has_model)]
    elif not config.decode_buckets:
        steps = [0] * options.uses_lookup + [3, MAX_DRAFTS] * has_model
        depths = [(depth, min(step, depth)) for depth in range(1, 1 + MAX_DRAFTS) for step in steps]
    elif not has_model:
        depths = [(1, 0), (3, 0), (7, 0)]
    else:
        depths = [(1, 1), (2, 2), (3, 3), *([(7, 0), (7, 3)] if options.uses_lookup else [(5, 5)])]
    return [Shape(*each) for each in dict.fromkeys(depths) if 1 <= each[0] <= deepest]


class Policy:
    def __init__(self, options: Speculation, costs: PassCosts, drafter: Drafter | None, config: EngineConfig) -> None:
        self._options, self._costs, self._drafter, self._config = options, costs, drafter, config
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()

    def shapes(self, sequences: int) -> list[Shape]:
        return round_shapes(self._options, self._config, self._drafter is not None, sequences)

    def plan(self, sequences: list[Sequence]) -> Round | None:
        """The round for sequences whose next token is allocated, or None for a plain step."""
        if not (shapes := self.shapes(len(sequences))):
            return None
        histories = [self._history(sequence) for sequence in sequences]
        odds = list(map(self._odds, sequences, histories))
        if self._options.drafts:
            shape, counts = shapes[0], [each.choose(shapes[0], -1.0) for each in odds]
        else:
            keys = sum(sequence.cached for sequence in sequences)
            shape, counts = self._best(shapes, odds, keys) or self._probe(histories, odds, keys)
        for history, (model, _) in zip(histories, counts, strict=True):
            history.idle_steps = 0 if model else history.idle_steps + 1
        if not any(map(any, counts)):
            return None
        return Round(shape, {each[0]: _plan(*each) for each in zip(sequences, histories, counts, strict=True)})

    def observe(self, sequence: Sequence, outcome: Outcome) -> None:
        if outcome.by_model and outcome.drafted:
            accepted = len(outcome.tokens) - 1
            for draft in range(min(accepted + 1, outcome.drafted)):  # those after a wrong one say nothing
                self._histories[sequence].model.count(draft < accepted)

    def cost(self, shape: Shape, sequences: int, keys: int, drafts: float) -> float:
        """Of a round with so many drafts in all. A depth of 0 is a plain step."""
        cost = self._costs(sequences, keys, 1 + shape.depth, drafts)
        if drafter := self._drafter:
            cost += (shape.model_steps + drafter.FOLLOW_COST) * drafter.costs(sequences, keys)
        return cost

    def _history(self, sequence: Sequence) -> _History:
        if (history := self._histories.get(sequence)) is None:
            lookup = Lookup(sequence.tokens) if self._options.uses_lookup else None
            history = self._histories[sequence] = _History(lookup)
        elif history.lookup:
            history.lookup.update(sequence.tokens)
        return history

    def _odds(self, sequence: Sequence, history: _History) -> Odds:
        room = min(sequence.limit - 1 - sequence.cached, MAX_DRAFTS)
        model = list(accumulate([history.model.rate] * room, mul)) if self._drafter else []
        if not (history.lookup and history.lookup.length):
            return Odds(model, [], 0.0)
        in_flight = sequence.unsettled - sequence.missing
        chances = history.lookup.chances(in_flight + room)
        *_, on_track = accumulate(chances[:in_flight], mul, initial=1.0)
        return Odds(model, list(accumulate(chances[in_flight:], mul)), on_track)

    def _best(self, shapes: list[Shape], odds: list[Odds], keys: int) -> tuple[Shape, list[tuple[int, int]]] | None:
        count, best = len(odds), None
        plain_rate = count / self.cost(Shape(0, 0), count, keys, 0)
        best_rate = _MIN_GAIN * plain_rate
        most_tokens = count + sum(sum(each.model) + each.on_track * sum(each.guess) for each in odds)
        for shape in shapes:
            empty, full = self.cost(shape, count, keys, 0), count * shape.depth
            if most_tokens / empty <= best_rate:  # the usual case where nothing is accepted, and it saves the host time
                continue
            draft_cost = (self.cost(shape, count, keys, full) - empty) / full
            counts = [each.choose(shape, draft_cost * plain_rate) for each in odds]
            expected = [each.expected(*chosen) for each, chosen in zip(odds, counts, strict=True)]
            drafts, accepted = map(sum, zip(*expected, strict=True))
            if (rate := (count + accepted) / self.cost(shape, count, keys, drafts)) > best_rate:
                best, best_rate = (shape, counts), rate
        return best

    def _probe(self, histories: list[_History], odds: list[Odds], keys: int) -> tuple[Shape, list[tuple[int, int]]]:
        """A model's acceptance shows only in rounds, so it gets a draft whenever plain steps have saved up the loss."""
        count, shape = len(histories), Shape(1, 1)
        if self._drafter:
            steps = _MIN_GAIN * self.cost(shape, count, keys, count) / self.cost(Shape(0, 0), count, keys, 0)
            loss = sum(steps - 1 - history.model.rate for history in histories)
            if _PROBE_SHARE * sum(history.idle_steps for history in histories) >= loss:
                for history in histories:
                    history.model.age(history.idle_steps)
                return shape, [(len(each.model[:1]), 0) for each in odds]
        return shape, [(0, 0)] * count


def _plan(sequence: Sequence, history: _History, counts: tuple[int, int]) -> Plan:
    guess = history.lookup.guess(GUESS_TOKENS) if history.lookup and counts[1] else []
    return Plan(sequence.limit, *counts, len(sequence.tokens) - 1, guess, sorted(sequence.end_tokens))
