"""What a chat template does with efforts and with old reasoning. Rendering small samples finds it out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from warpsmith.chat.formats import Call, Chat, Turn
from warpsmith.checkpoint.tokenizer.markup import joined, with_markers
from warpsmith.errors import ArgumentError

# Python's callers get every family's reasoning between these, which are Qwen3's.
THINK_OPEN, THINK_CLOSE = "<think>\n", "\n</think>\n\n"

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HELLO = Turn("user", "Hello")
_EXCHANGE = [
    _HELLO,
    Turn("assistant", "", "First.", [Call("1", "f", {})]),
    Turn("tool", "One", call_id="1"),
    Turn("assistant", "Again.", "", [Call("2", "f", {})]),
    Turn("tool", "Two", call_id="2"),
    Turn("assistant", "Done.", "Last."),
]


class Quirks:
    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._render = render
        self.nearest_effort = cache(self._nearest_effort)

    def with_old_reasoning(self, turns: list[Turn]) -> list[Turn]:
        """The turns, such that the template prints the reasoning before the last user's turn, if it can be made to.

        Qwen3.5's drops that reasoning, which changes a prompt from the previous user's turn on and loses its cache.
        """
        return _inlined(turns) if self._needs_inlining else turns

    def _nearest_effort(self, effort: str) -> str:
        """The nearest that the template takes, and of two the lower. Qwen3.8's raises an error for "high"."""
        wanted = _EFFORTS.index(effort)
        for near in sorted(_EFFORTS, key=lambda other: abs(_EFFORTS.index(other) - wanted)):
            with suppress(ArgumentError):
                self._render(Chat([_HELLO], variables={"reasoning_effort": near}))
                return near
        return effort

    @cached_property
    def _needs_inlining(self) -> bool:
        """Whether it takes `_inlined`, and no less, for a new turn to leave the earlier ones as they were."""
        chat, later = (
            Chat(_EXCHANGE, keeps_reasoning=True, variables={"add_generation_prompt": False}),
            [*_EXCHANGE, _HELLO],
        )
        try:
            before, plain, inlined = (
                self._render(replace(chat, turns=each)) for each in (_EXCHANGE, later, _inlined(later))
            )
        except ArgumentError:
            return False
        return inlined.startswith(before) and not plain.startswith(before)


def _inlined(turns: list[Turn]) -> list[Turn]:
    """Reasoning before the last user's turn moves into the content. A space in its place stops templates from looking
    for it there."""
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    opening, closing = (with_markers(tag, [tag.strip()]) for tag in (THINK_OPEN, THINK_CLOSE))
    return [
        replace(turn, content=joined([opening, turn.reasoning.strip(), closing, turn.content.strip()]), reasoning=" ")
        if turn.role == "assistant" and index < last
        else turn
        for index, turn in enumerate(turns)
    ]
