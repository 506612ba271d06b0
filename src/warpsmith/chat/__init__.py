"""Text over the engine's tokens: the one path that Python, `warpsmith run` and the server all take."""

from warpsmith.chat.engine import Completion, Engine, load

__all__ = ["Completion", "Engine", "load"]
