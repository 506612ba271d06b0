"""How each family writes tool calls and reasoning: into a prompt, and out of an answer."""

from warpsmith.server.dialects.base import Dialect, Start
from warpsmith.server.dialects.harmony import Harmony
from warpsmith.server.dialects.reader import Piece, Reader
from warpsmith.server.dialects.tagged import Granite, QwenJson, QwenXml, Tagged

__all__ = ["Dialect", "Piece", "Reader", "Start", "dialect_of"]

_SIGNS = (("<parameter=", QwenXml), ("<|tool_call|>", Granite), ("<tool_call>", QwenJson))


def dialect_of(template: str) -> Dialect:
    """By the tags in the chat template's source: fine-tunes change a model's name, and one family has several forms."""
    if "<|channel|>" in template:
        return Harmony()
    family = next((family for sign, family in _SIGNS if sign in template), Tagged)
    return family(thinks="think>" in template)
