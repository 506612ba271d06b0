"""The families, and calls as DeepSeek, Gemma 4 and GLM write them."""

import json

from warpsmith.chat.formats import format_of

DS_CALLS, DS_CALL, DS_SEPARATOR, DS_END, DS_ENDS = DS_TOKENS = [
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
]
QUOTE = '<|"|>'
FORMATS = {
    "plain": format_of("{{ messages }}"),
    "granite": format_of("respond with <|tool_call|>"),
    "qwen": format_of("<tool_call> </think>"),
    "xml": format_of("<tool_call> <function= <parameter= </think>"),
    "harmony": format_of("<|channel|>"),
    "r1": format_of(f"{DS_CALLS} ```json </think>"),
    "v3.1": format_of(f"{DS_CALLS} </think>"),
    "gemma": format_of("<|channel>thought <|tool_call>"),
    "glm": format_of("<tool_call> <arg_key> </think>"),
}


def merged(pieces):
    found = []
    for kind, text in pieces:
        if found and found[-1][0] == kind != "call":
            text = found.pop()[1] + text
        found.append((kind, text))
    return found


def deepseek(*calls, between=""):
    return DS_CALLS + between.join(DS_CALL + call + DS_END for call in calls) + DS_ENDS


def fenced(name, arguments):
    return f"function{DS_SEPARATOR}{name}\n```json\n{arguments}\n```"


def glm(name, between="", **values):
    pairs = (f"<arg_key>{key}</arg_key>{between}<arg_value>{value}</arg_value>" for key, value in values.items())
    return between.join([f"<tool_call>{name}", *pairs, "</tool_call>"])


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)
