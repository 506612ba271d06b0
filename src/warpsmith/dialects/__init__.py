"""How each family writes tool calls and reasoning: into a prompt, and out of an answer."""

import re

from warpsmith.dialects import deepseek
from warpsmith.dialects.base import Dialect, Start
from warpsmith.dialects.conversation import Call, Chat, Json, Tool, Turn
from warpsmith.dialects.gemma import Gemma
from warpsmith.dialects.harmony import Harmony
from warpsmith.dialects.reader import Piece, Reader
from warpsmith.dialects.tagged import Granite, QwenJson, QwenXml, Tagged

__all__ = ["Call", "Chat", "Dialect", "Json", "Piece", "Reader", "Start", "Tool", "Turn", "dialect_of"]

_SIGNS = (
    ("<arg_key>", Tagged),  # GLM has Qwen's outer tag, around a form of its own that is not read here
    ("<parameter=", QwenXml),
    ("<|tool_call|>", Granite),
    ("<tool_call>", QwenJson),
)


def dialect_of(template: str) -> Dialect:
    """By the tags in the chat template's source: fine-tunes change a model's name, and one family has several forms."""
    if "<|channel|>" in template:
        return Harmony()
    if "<|channel>" in template:
        return Gemma()
    thinks = "think>" in template
    if deepseek.CALLS in template:
        version = deepseek.DeepSeekV3 if "```json" in template else deepseek.DeepSeekV31
        return version(thinks, lists_tools=re.search(r"\btools\b", template) is not None)
    return next((family for sign, family in _SIGNS if sign in template), Tagged)(thinks)
