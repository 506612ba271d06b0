"""One prompt and its answer, as the scheduler and the runner see them."""

from dataclasses import dataclass, field
from typing import Literal

from warpsmith.ops.sample import Sampling

FinishReason = Literal["stop", "length", "abort"]


@dataclass(eq=False)
class Sequence:
    """`tokens` is the only truth: `pages` and `cached` can be dropped at any time and made again from it."""

    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    limit: int  # the length at which it ends
    end_tokens: frozenset[int]
    sampling: Sampling
    aborted: bool = False
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # the positions that `pages` hold once all scheduled work has run

    @property
    def finish_reason(self) -> FinishReason | None:
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self.end_tokens:
            return "stop"
        if len(self.tokens) >= self.limit:
            return "length"
        return "abort" if self.aborted else None
