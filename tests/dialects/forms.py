"""Calls as DeepSeek and Gemma 4 write them."""

import json

DS_CALLS, DS_CALL, DS_SEPARATOR, DS_END, DS_ENDS = DS_TOKENS = [
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
]
QUOTE = '<|"|>'


def deepseek(*calls, between=""):
    return DS_CALLS + between.join(DS_CALL + call + DS_END for call in calls) + DS_ENDS


def fenced(name, arguments):
    return f"function{DS_SEPARATOR}{name}\n```json\n{arguments}\n```"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)
