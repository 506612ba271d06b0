"""How each family writes tool calls and reasoning: into a prompt, and out of an answer."""

import re

from warpsmith.chat.formats import deepseek
from warpsmith.chat.formats.base import ChatFormat, Reasoning, Start
from warpsmith.chat.formats.conversation import Call, Chat, Json, Output, Tool, Turn
from warpsmith.chat.formats.gemma import Gemma
from warpsmith.chat.formats.glm import Glm
from warpsmith.chat.formats.harmony import Harmony
from warpsmith.chat.formats.reader import Piece, Reader
from warpsmith.chat.formats.tagged import Granite, QwenJson, QwenXml, Tagged

__all__ = [
    "Call",
    "Chat",
    "ChatFormat",
    "Json",
    "Output",
    "Piece",
    "Reader",
    "Reasoning",
    "Start",
    "Tool",
    "Turn",
    "format_of",
]

_SIGNS = (
    ("<arg_key>", Glm),  # before Qwen's forms, whose outer tag it shares
    ("<parameter=", QwenXml),
    ("<|tool_call|>", Granite),
    ("<tool_call>", QwenJson),
)


def format_of(template: str) -> ChatFormat:
    """The format whose tags are in a chat template. A model's name would not tell, since fine-tunes change it."""
    if "<|channel|>" in template:
        return Harmony()
    if "<|channel>" in template:
        return Gemma()
    thinks = "think>" in template
    if deepseek.CALLS in template:
        version = deepseek.DeepSeekV3 if "```json" in template else deepseek.DeepSeekV31
        return version(thinks, lists_tools=re.search(r"\btools\b", template) is not None)
    return next((family for sign, family in _SIGNS if sign in template), Tagged)(thinks)
