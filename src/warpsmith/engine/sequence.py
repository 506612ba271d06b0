"""One prompt and its answer, as the scheduler and the runner see them."""

from dataclasses import dataclass, field
from typing import Literal

from warpsmith.ops.sample import Sampling

FinishReason = Literal["stop", "length", "abort", "error"]
Logprobs = tuple[float, list[tuple[int, float]]]  # a token's own, and the likeliest tokens with theirs


@dataclass(eq=False)
class Sequence:
    """`tokens` is the only truth: its pages and its slot can be dropped at any time and made again from it."""

    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    limit: int  # the length at which it ends
    end_tokens: frozenset[int]
    sampling: Sampling
    alternatives: int | None = None  # how many to list beside each log-probability; None wants none of it
    salt: str | None = None  # it shares the cache only with sequences that have the same
    logprobs: list[Logprobs] = field(default_factory=list)
    watched: bool = True  # whether its tokens are read as they come, and not only at the end
    added: bool = False  # whether it came from `add`, so that `step` reports it
    aborted: bool = False
    failed: bool = False  # whether its logits were NaN, infinite or all zero
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # the positions that `pages` hold once all scheduled work has run
    reused: int | None = None  # the tokens of the prompt that were found in the cache when it first ran
    slot: int | None = None  # of a running sequence's recurrent state, which stands after `cached` tokens
    snapshot_lengths: set[int] = field(default_factory=set)  # at which its prefill should leave snapshots
    snapshots: dict[int, int] = field(default_factory=dict)  # length -> slot, for the chunk that is scheduled

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def missing(self) -> int:
        """The tokens that the cache lacks. A decode step takes the last."""
        return len(self.tokens) - self.cached

    @property
    def finish_reason(self) -> FinishReason | None:
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self.end_tokens:
            return "stop"
        if len(self.tokens) >= self.limit:
            return "length"
        return "error" if self.failed else "abort" if self.aborted else None

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        if logprobs is not None:  # first, and over any that an interrupt left without its token
            self.logprobs[len(self.tokens) - self.prompt_length :] = [logprobs]
        self.tokens.append(token)
