"""The caller's choice of speculation, checked."""

import os
from numbers import Integral
from typing import Literal, NamedTuple, cast, get_args

from warpsmith.errors import ArgumentError, shown
from warpsmith.ops.batch import MAX_DRAFTS

Mode = Literal["auto", "off", "lookup", "mtp", "model"]


class Speculation(NamedTuple):
    mode: Mode = "auto"
    drafts: int | None = None  # in every round; None adapts
    draft_model: str | os.PathLike[str] | None = None

    @property
    def may_use_head(self) -> bool:
        return self.mode in ("auto", "mtp") and self.draft_model is None

    @property
    def uses_lookup(self) -> bool:
        return self.mode in ("auto", "lookup")


OFF = Speculation("off")


def check_speculation(speculate: object, drafts: object, draft_model: object) -> Speculation:
    if not isinstance(speculate, str) or speculate not in get_args(Mode):
        raise ArgumentError(f"speculate is {shown(speculate)}; it should be one of {', '.join(get_args(Mode))}")
    if drafts is not None:
        if isinstance(drafts, bool) or not isinstance(drafts, Integral) or not 1 <= int(drafts) <= MAX_DRAFTS:
            raise ArgumentError(f"drafts is {shown(drafts)}; it should be None or an integer from 1 to {MAX_DRAFTS}")
        if speculate == "off":
            raise ArgumentError(f"drafts is {drafts}; with speculate off it should be left out")
    if draft_model is None and speculate == "model":
        raise ArgumentError("speculate is 'model', so draft_model should name a smaller model with the same vocabulary")
    if draft_model is not None:
        if not isinstance(draft_model, str | os.PathLike) or not os.fspath(draft_model):
            raise ArgumentError(f"draft_model is {shown(draft_model)}; it should be a hub id, a folder or a GGUF file")
        if speculate not in ("auto", "model"):
            raise ArgumentError(f"speculate is {speculate!r}; with a draft_model it should be auto or model")
    return Speculation(cast("Mode", speculate), None if drafts is None else int(drafts), draft_model)
