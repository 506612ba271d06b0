"""Text over the engine's tokens: the one path that Python, `warpsmith run` and the server all take.

`model.ChatModel` renders a conversation with `template/` and tokenizes it with `encoder`. `answer.Answer` detokenizes
what the engine draws, parses it and watches for stop strings. `formats/` knows how each family writes reasoning and
tool calls, in both directions.
"""

from warpsmith.chat.completion import Completion
from warpsmith.chat.engine import Engine, load

__all__ = ["Completion", "Engine", "load"]
