"""Seeded answers in every family, damaged as models damage them, and streamed in chunks that end anywhere."""

import itertools
import json
import random
import re
import sys

import pytest

from tests.chat.forms import DS_CALL, DS_END, DS_SEPARATOR, FORMATS, QUOTE, deepseek, fenced, gemma, merged
from warpsmith.chat.formats import Chat, Tool

SCHEMA = {
    "properties": {
        "path": {"$ref": "#/$defs/Text"},
        "body": {"type": "string"},
        "count": {"allOf": [{"type": "integer"}]},
        "tags": {"type": "array"},
        "style": {"type": "object"},
    },
    "$defs": {"Text": {"type": "string"}},
}
TOOLS = [Tool("save", None, SCHEMA), Tool("files.save-as", None, SCHEMA)]
NAMES = [tool.name for tool in TOOLS]
TEXTS = [
    *("", "007", "3.10", "None", "é🙂", 'say "hi", it\'s: {a}', "C:\\new\\", "\n    if a:\r\n\tb\n\n", "[INFO] }]"),
    *("```sh\nls\n```", "a\n```", "x < y", '<job>\n  <parameter name="depth">7</parameter>\n</job>', "</function> a"),
]
NEXT = "<|end|><|start|>assistant"
CALLERS = [family for family, chat_format in FORMATS.items() if chat_format.has_tools]
REASONING = dict.fromkeys(("qwen", "xml", "r1", "v3.1", "glm"), ("<think>\n", "\n</think>\n\n"))
REASONING["gemma"] = ("<|channel>thought\n", "\n<channel|>")
ROUNDS = 60


def draw_arguments(rng):
    values = {"path": rng.choice(TEXTS), "body": rng.choice(TEXTS), "count": rng.randint(-99, 999)}
    values |= {
        "tags": rng.sample(["red", "it's", 1.5, True, None, []], 2),
        "style": {"a": {"b": rng.choice(TEXTS[:9])}},
    }
    return dict(rng.sample(sorted(values.items()), rng.randint(0, 3)))


def write(family, name, arguments, damage=None):
    """One call. A damage that the family's form cannot have changes nothing."""
    body = repr(arguments) if damage == "python" else json.dumps(arguments, ensure_ascii=damage == "escapes")
    if family == "gemma" and damage != "python":
        body = gemma(arguments)
    body = {"comma": body[:-1] + ",}", "brace": body + "}", "open": body[:-1]}.get(damage, body)
    if damage == "empty" and not arguments:
        body = ""
    closers = {"no closer": 0, "two closers": 2}.get(damage, 1)
    if family in ("qwen", "granite"):
        members = [f'"name": "{name}"', f'"arguments": {json.dumps(body) if damage == "string" else body or "null"}']
        named = "{" + ", ".join(members[:: -1 if damage == "name last" else 1]) + "}"
        return (
            f"<|tool_call|>[{named}{']' * closers}"
            if family == "granite"
            else f"<tool_call>\n{named}" + "\n</tool_call>" * closers
        )
    if family == "xml":
        return write_xml(name, arguments, damage, closers)
    if family == "glm":
        return write_glm(name, arguments, damage) + "</tool_call>" * closers
    if family == "harmony":
        kind = "json" if damage == "joined" else " <|constrain|>json"
        idle = f"<|channel|>commentary to=assistant{NEXT}" if damage == "idle header" else ""
        message = "" if damage == "no message" else "<|message|>"
        return f"{idle}<|channel|>commentary to=functions.{name}{kind}{message}{body}"
    if family == "gemma":
        if damage == "parentheses":
            body = "(" + ", ".join(f"{key}={gemma(value)}" for key, value in arguments.items()) + ")"
        return f"<|tool_call>call:{'acme:' if damage == 'namespace' else ''}{name}{body}" + "<tool_call|>" * closers
    call = fenced(name, body) if family == "r1" else name + DS_SEPARATOR + body
    return deepseek(call) if closers == 1 else DS_CALL + call + DS_END * closers


def write_xml(name, arguments, damage, closers):
    text = "" if damage == "no opener" else "<tool_call>\n"
    text += f"<function={name}>\n"
    for key, value in arguments.items():
        written = value if isinstance(value, str) else repr(value) if damage == "python" else json.dumps(value)
        text += f"<parameter={key}>\n{written}\n{'' if damage == 'open parameter' else '</parameter>' + chr(10)}"
    return text + ("" if damage == "open" else "</function>") + "\n</tool_call>" * closers


def write_glm(name, arguments, damage):
    if damage in ("comma", "parentheses"):
        return f"<tool_call>{name}{json.dumps(arguments)}"
    lost = {
        "no opener": "<arg_key>",
        "open": "</arg_key>",
        "no message": "<arg_value>",
        "open parameter": "</arg_value>",
    }
    text, between = f"<tool_call>{name}", "\n" * (damage in ("joined", "no opener"))
    for key, value in arguments.items():
        written = value if isinstance(value, str) else repr(value) if damage == "python" else json.dumps(value)
        parts = [between, "<arg_key>", key, "</arg_key>", between, "<arg_value>", written, "</arg_value>"]
        text += "".join(part for part in parts if part != lost.get(damage))
    return text


DAMAGES = [
    *(None, "python", "escapes", "comma", "brace", "open", "empty", "no closer", "two closers", "string", "name last"),
    *("joined", "idle header", "no message", "parentheses", "namespace", "no opener", "open parameter"),
]


def draw_answer(rng, family, damages=DAMAGES):
    """Its text, and the calls that it makes. It may also draft a call, show one, or make a tool up."""
    calls = [(rng.choice(NAMES), draw_arguments(rng)) for _ in range(rng.randint(1, 2))]
    parts = [write(family, *call, rng.choice(damages)) for call in calls]
    if rng.random() < 0.3:
        parts.insert(rng.randint(0, len(parts)), write(family, "Ann", draw_arguments(rng)))
    if family == "harmony":
        before = rng.choice(
            ["", f"<|channel|>analysis<|message|>Hm.{NEXT}", f"<|channel|>analysis to=python<|message|>1{NEXT}"]
        )
        return before + NEXT.join(parts), calls
    other = write(family, "save", draw_arguments(rng))
    before = ["", "Let me see.\n\n", "```sh\nls\n```\n", "Never closed:\n```py\nx = 1\n", f"So:\n```\n{other}\n```\n"]
    if family in REASONING:
        opening, closing = REASONING[family]
        before += [f"{opening}A draft:\n{other}{closing}", f"{opening}I should save it.\n\n"]
    return rng.choice(before) + "\n".join(parts), calls


def tokenized(family, text, reserved):
    """With `reserved`, each marker is a token. Every other character is one."""
    markers = FORMATS[family].markers if reserved else ()
    return re.findall("|".join([*map(re.escape, markers), "."]), text, re.DOTALL)


def read(family, tokens, *, reserved, rng=None, cut=False):
    """In chunks of random lengths, or without `rng` in the longest that there can be."""
    reader, pieces = FORMATS[family].start("", Chat([], TOOLS)).reader, []
    reader.reserve(reader.markers if reserved else ())
    for markup, run in itertools.groupby(tokens, lambda token: len(token) > 1):
        text = "".join(run)
        while text:
            size = rng.choice([1, 1, 2, 3, 7, 30]) if rng and not markup else len(text)
            pieces += reader.feed(text[:size], markup=markup)
            text = text[size:]
    return merged(pieces + reader.finish(cut=cut))


def calls_in(pieces):
    """With None for arguments that are not JSON."""
    calls = []
    for (before, _), (kind, text) in itertools.pairwise([("", ""), *pieces]):
        if kind == "call":
            calls.append((text, None))
        elif kind == "arguments":
            assert before == "call"
            try:
                calls[-1] = calls[-1][0], json.loads(text.encode(), parse_constant=pytest.fail)
            except json.JSONDecodeError:
                continue
    return calls


def seeded(family):
    return ((random.Random(f"{family} {seed}"), seed % 2 == 0) for seed in range(ROUNDS))


@pytest.mark.parametrize("family", CALLERS)
def test_a_damaged_answer_makes_the_calls_that_it_meant(family):
    for rng, reserved in seeded(family):
        text, calls = draw_answer(rng, family)
        tokens = tokenized(family, text, reserved)
        whole = read(family, tokens, reserved=reserved)
        assert calls_in(whole) == calls, text
        assert read(family, tokens, reserved=reserved, rng=rng) == whole, text


@pytest.mark.parametrize("family", CALLERS)
def test_whatever_the_damage_a_call_is_an_object_for_an_offered_tool(family):
    scraps = [
        *FORMATS[family].markers,
        *"{}[]()\"',:=<>\\\n",
        "```",
        "\\ud800",
        "NaN",
        "</parameter>",
        "<parameter=a>",
    ]
    for rng, reserved in seeded(family):
        tokens = tokenized(family, draw_answer(rng, family)[0], reserved)
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(tokens) + 1)
            tokens[at : at + rng.choice([0, 1, 5, 200])] = tokenized(family, rng.choice(["", *scraps]), reserved)
        whole = read(family, tokens, reserved=reserved)
        assert all(name in NAMES and isinstance(each, dict) for name, each in calls_in(whole)), "".join(tokens)
        assert read(family, tokens, reserved=reserved, rng=rng) == whole, "".join(tokens)


@pytest.mark.parametrize("family", CALLERS)
def test_a_call_that_is_cut_is_never_completed(family):
    for rng, reserved in seeded(family):
        arguments = draw_arguments(rng)
        tokens = tokenized(family, write(family, "save", arguments, rng.choice(DAMAGES)), reserved)
        for _ in range(3):
            part = tokens[: rng.randrange(len(tokens))]
            whole = read(family, part, reserved=reserved, cut=True)
            assert calls_in(whole) in ([], [("save", None)], [("save", arguments)]), "".join(part)
            assert read(family, part, reserved=reserved, rng=rng, cut=True) == whole, "".join(part)


@pytest.mark.parametrize("family", CALLERS)
def test_markers_in_ordinary_tokens_are_text(family):
    text = "".join(REASONING.get(family, ())) + write(family, "save", {"path": "a"})
    assert read(family, text, reserved=True) == [("text", text)]
    body = " ".join(FORMATS[family].markers)
    before, after = write(family, "save", {"body": "§"}).split("§")
    spelled = body if family in ("xml", "gemma", "glm") else json.dumps(body, ensure_ascii=False)[1:-1]
    tokens = [*tokenized(family, before, True), *spelled, *tokenized(family, after, True)]
    assert calls_in(read(family, tokens, reserved=True)) == [("save", {"body": body})]


def steps(family, text):
    """The functions called in reading it, which unlike a time are the same on a busy machine."""
    count, before = itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(count))
    try:
        read(family, text, reserved=False, rng=random.Random(0))
    finally:
        sys.setprofile(before)
    return next(count)


@pytest.mark.parametrize("family", CALLERS)
def test_reading_is_linear(family):
    call = write(family, "save", {"body": "§"})
    opened, thinking = call[: call.index("§")], REASONING.get(family, [""])[0]
    runs = [("", call), ("```\n", call), (thinking, call + "No."), ("", opened), ("", "\n" * 20), (opened, "\n" * 20)]
    runs += [(opened, each) for each in ('", x', "}\n", QUOTE + "[", "</parameter>\n", "\n</function>x", "<function=")]
    if family == "glm":
        runs += [(opened, f"{marker} x") for marker in FORMATS[family].markers]
    for start, unit in runs:
        assert steps(family, start + unit * 32) < 4.6 * steps(family, start + unit * 8), (start, unit)
