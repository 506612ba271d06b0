"""One prompt and its answer, as the scheduler and the runner see them."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from warpsmith.engine.constraint import Constraint
from warpsmith.engine.prompt_scores import Logprobs as Logprobs
from warpsmith.engine.prompt_scores import PromptScores
from warpsmith.errors import ArgumentError, NumericalError
from warpsmith.ops.batch import PAGE_TOKENS, Span
from warpsmith.ops.sample import Sampling

FinishReason = Literal["stop", "length", "abort", "error"]


class LogitBias(NamedTuple):
    tokens: np.ndarray  # int64
    values: np.ndarray  # float32, to add to their logits


@dataclass(eq=False)
class Sequence:
    """`tokens` is the only truth: all that is cached can be dropped at any time and made again from it."""

    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    limit: int  # the length at which it ends
    end_tokens: frozenset[int]
    sampling: Sampling
    top_logprobs: int | None = None  # how many alternatives to list beside each log-probability; None wants none of it
    salt: str | None = None  # it shares the cache only with sequences that have the same
    logit_bias: LogitBias | None = None
    constraints: list[Constraint] = field(default_factory=list)  # the first prevails where they disagree
    prompt_scores: PromptScores | None = None
    streaming: bool = True  # whether its tokens are read as they come, and not only at the end
    owner: Any = None  # for whoever added it
    logprobs: list[Logprobs] = field(default_factory=list)
    aborted: bool = False
    failed: bool = False  # whether its logits were NaN, infinite or all zero
    reused: int | None = None  # the tokens of the prompt that were found in the cache when it first ran
    draft_counts: list[tuple[int, int]] = field(default_factory=list)  # for each token of the answer: `drafts_among`

    # The rest belongs to the cache manager.
    cached: int = 0  # the positions that are cached once all scheduled work has run, if it accepts no more drafts
    unsettled: int = 0  # the drafts in scheduled work, which may each add a position
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # of sliding-window layers, if they have a pool apart
    slot: int | None = None  # of its recurrent state, which stands after `cached` tokens
    forks: set[int] = field(default_factory=set)  # the lengths from which later prompts are likely to go on
    snapshots: dict[int, int] = field(default_factory=dict)  # the slot for each fork in the chunk that is scheduled

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def missing(self) -> int:
        """The tokens that the host has and the cache lacks. It is under 1 while a token is on its way to the host."""
        return len(self.tokens) - self.cached

    @property
    def reach(self) -> int:
        """The positions that scheduled work may write."""
        return min(self.cached + self.unsettled, self.limit)

    @property
    def is_on_last_token(self) -> bool:
        """Whether work that is already scheduled brings it to its limit."""
        return self.cached + 1 >= self.limit

    @property
    def is_steered(self) -> bool:
        """Whether the host has a part in sampling its tokens."""
        return bool(self.constraints or self.logit_bias)

    @property
    def is_scoring_prompt(self) -> bool:
        return self.prompt_scores is not None and not self.prompt_scores.is_done

    @property
    def reusable(self) -> list[int]:
        """The tokens that the cache may stand in for. The last must run for its logits, as must those to be scored."""
        return self.tokens[: self.prompt_scores.scored if self.prompt_scores and self.is_scoring_prompt else -1]

    @property
    def page_tables(self) -> tuple[list[int], ...]:
        return (self.pages, self.window_pages) if self.window_pages else (self.pages,)

    @property
    def cached_tokens(self) -> int:
        """`reused` as clients are told it, in whole pages: an exact count would confirm a guess at another's prompt."""
        return (self.reused or 0) // PAGE_TOKENS * PAGE_TOKENS

    @property
    def finish_reason(self) -> FinishReason | None:
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self.end_tokens:
            return "error" if self._constraint_error else "stop"
        if len(self.tokens) >= self.limit:
            return "length"
        return "error" if self.failed else "abort" if self.aborted else None

    def drafts_among(self, count: int) -> tuple[int, int]:
        """The drafts that had been verified, and those accepted, by the time that the answer had `count` tokens."""
        return self.draft_counts[count - 1] if 0 < count <= len(self.draft_counts) else (0, 0)

    def append(self, token: int, logprobs: Logprobs | None, drafted: int = 0, accepted: int = 0) -> None:
        count = len(self.tokens) - self.prompt_length
        before = self.drafts_among(count)
        self.draft_counts[count:] = [(before[0] + drafted, before[1] + accepted)]
        if logprobs is not None:  # first, and over any that an interrupt left without its token
            self.logprobs[count:] = [logprobs]
        self.tokens.append(token)

    def forget_cache(self) -> None:
        self.cached, self.pages, self.window_pages, self.slot, self.snapshots = 0, [], [], None, {}
        self.unsettled = 0

    def raise_if_failed(self) -> None:
        if self.failed:
            raise NumericalError(
                f"the model's logits after token {len(self.tokens):,} are NaN, infinite or all zero. The likely "
                "causes are damaged weights (download them again), a bad conversion or quantisation, and an overflow "
                "in FP16 (use a BF16 checkpoint)"
            )
        if self.finish_reason == "error":
            raise ArgumentError(self._constraint_error)

    @property
    def _constraint_error(self) -> str:
        return next(filter(None, (constraint.error_in(self.answer) for constraint in self.constraints)), "")


Chunk = tuple[Sequence, Span]  # the tokens that a sequence prefills in one step
