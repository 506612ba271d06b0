"""The matrix core of `core.cuh`, on which every product of many tokens is built: its tiles and its sources."""

from warpsmith.ops.matrix.core import SLICE, Core, Work, choose_core, token_bucket
from warpsmith.ops.matrix.sources import Source, copied, source_of

__all__ = ["SLICE", "Core", "Source", "Work", "choose_core", "copied", "source_of", "token_bucket"]
