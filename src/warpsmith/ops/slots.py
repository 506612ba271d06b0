"""Where the sequences of a step keep their recurrent state."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Slots:
    """A slot holds one state of one sequence, in every recurrent layer. No slot may be named twice in a step.

    Without `starts`, token i is the next of sequence i. With them, sequence i has the tokens from `starts[i]` up to
    `starts[i + 1]`, which may be none, and any rows after the last sequence are repeats of its last token.

    Only the device reads these, so one graph serves any values.
    """

    own: Tensor  # int32 [sequences]
    starts: Tensor | None = None  # int32 [sequences + 1]
    snapshots: Tensor | None = None  # int32 [tokens]: -1, or at the end of a page a slot that gets a copy of the state
