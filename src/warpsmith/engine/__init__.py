"""Run a model: the paged cache, batching, decode graphs, and the loops over them that users call."""

from warpsmith.engine.engine import Engine
from warpsmith.engine.loading import load
from warpsmith.engine.request import Completion

__all__ = ["Completion", "Engine", "load"]
