"""Each family's written form, and that no way of cutting a text changes what it parses to."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.forms import (
    DS_CALL,
    DS_CALLS,
    DS_END,
    DS_SEPARATOR,
    FORMATS,
    QUOTE,
    deepseek,
    fenced,
    gemma,
    glm,
    merged,
)
from warpsmith.chat.answer import StopStrings
from warpsmith.chat.formats import Call, Chat, Tool, Turn, format_of

TYPES = {"city": "string", "days": "integer", "metric": "boolean", "tags": "array", "code": ["string", "null"]}
TOOLS = [Tool("weather", None, {"properties": {name: {"type": kind} for name, kind in TYPES.items()}})]
OFFERED = [*TOOLS, *(Tool(name, None, {}) for name in ("time", "get-time", "f", "function"))]
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def parse(family, pieces, prompt="", tools=OFFERED, cut=False, **chat):
    _, reader, lead = FORMATS[family].start(prompt, Chat([], tools, **chat))
    return merged([piece for text in (lead, *pieces) for piece in reader.feed(text)] + reader.finish(cut=cut))


def call(arguments, name="weather"):
    return [("call", name), ("arguments", arguments)]


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


OSLO = '{"city": "Oslo"}'
NAMED = f'{{"name": "weather", "arguments": {OSLO}}}'
SHOWN = f"So: {glm('weather', days=1)} </arg_value> </tool_call>!"
EXAMPLES = [
    (
        "glm",
        f"<think>Hm.</think>So.{glm('weather', city='Oslo')}",
        [("reasoning", "Hm."), ("text", "So."), *call(OSLO)],
    ),
    ("glm", glm("weather", "\n", city=" 7\n", days=7), call('{"city": " 7\\n", "days": 7}')),
    ("glm", glm("time") + glm("weather", tags="['a']"), call("{}", "time") + call('{"tags": ["a"]}')),
    ("glm", glm("weather", city=SHOWN), call(json.dumps({"city": SHOWN}))),
    ("glm", "<tool_call>weather city</arg_key><arg_value>Oslo</tool_call>Done.", [*call(OSLO), ("text", "Done.")]),
    ("glm", f"<tool_call>{NAMED}</tool_call>", call(OSLO)),
    ("glm", "Write <tool_call> time and so on.", [("text", "Write <tool_call> time and so on.")]),
    ("glm", glm("Ann", city="Oslo"), [("text", glm("Ann", city="Oslo"))]),
    ("plain", " <think>a</think> <tool_call> ", [("text", " <think>a</think> <tool_call> ")]),
    ("granite", f"<|tool_call|>[{NAMED}, {NAMED}]", call(OSLO) * 2),
    ("granite", f'<tool_call>[{{"arguments": {OSLO}, "name": "weather"}}]', call(OSLO)),
    ("granite", '<|tool_call|>[{"name": "time"}]', call("{}", "time")),
    ("granite", "<|tool_call|>[]", [("text", "<|tool_call|>[]")]),
    ("qwen", "<think>\nHm.\n</think>\n\nYes.\n", [("reasoning", "Hm."), ("text", "Yes.\n")]),
    ("qwen", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
    ("qwen", "<think>\nStill going", [("reasoning", "Still going")]),
    ("qwen", "  a <think> b < c <tool", [("text", "  a <think> b < c <tool")]),
    ("qwen", f"<think>Try <tool_call>{NAMED}</think>", [("reasoning", f"Try <tool_call>{NAMED}")]),
    ("qwen", "Look." + f"\n<tool_call>\n{NAMED}\n</tool_call>" * 2, [("text", "Look."), *call(OSLO) * 2]),
    ("qwen", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(OSLO)}}}</tool_call>', call(OSLO)),
    (
        "qwen",
        '<tool_call>{"name": "f", "arguments": {"a": "}\\"</tool_call>"}}',
        call('{"a": "}\\"</tool_call>"}', "f"),
    ),
    ("qwen", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo}}\n</tool_call>', call(OSLO)),
    ("qwen", "<tool_call>is a tag</tool_call>", [("text", "<tool_call>is a tag</tool_call>")]),
    ("xml", "Look.\n\n" + xml(city="Oslo") + "\n" + xml(), [("text", "Look."), *call(OSLO), *call("{}")]),
    ("xml", xml(city=12, days=12, metric=True), call('{"city": "12", "days": 12, "metric": true}')),
    ("xml", xml(tags='["a"]', code=7, days="many"), call('{"tags": ["a"], "code": "7", "days": "many"}')),
    ("xml", xml(code=None, other="NaN", city=""), call('{"code": null, "other": "NaN", "city": ""}')),
    ("xml", xml(city='\n  "a" <b>\n'), call('{"city": "\\n  \\"a\\" <b>\\n"}')),
    ("xml", "<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>", call(OSLO)),
    ("xml", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo", call(OSLO)),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        [("reasoning", "Hm."), ("text", "Yes.")],
    ),
    (
        "harmony",
        "<|channel|>commentary<|message|>Look.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>",
        [("text", "Look."), *call(OSLO)],
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}", call(OSLO)),
    (
        "r1",
        "<think>\nHm.\n</think>\nLook." + deepseek(fenced("weather", OSLO), fenced("time", "{}"), between="\n"),
        [("reasoning", "Hm."), ("text", "Look."), *call(OSLO), *call("{}", "time")],
    ),
    ("r1", deepseek(fenced("weather", '{"city": "```"}')) + "Done", [*call('{"city": "```"}'), ("text", "Done")]),
    ("r1", deepseek(fenced("weather", "")), call("{}")),
    ("r1", f"{DS_CALLS}{DS_CALL}function{DS_SEPARATOR}weather\n```json\n{OSLO[:-1]}", call(OSLO)),
    ("v3.1", "Look." + deepseek(*[f"weather{DS_SEPARATOR}{OSLO}"] * 2), [("text", "Look."), *call(OSLO) * 2]),
    ("v3.1", deepseek(f"function{DS_SEPARATOR}{OSLO}"), call(OSLO, "function")),
    ("v3.1", f"{DS_CALL}weather{DS_SEPARATOR}{DS_END}", call("{}")),
    ("v3.1", f"{DS_CALLS} is a tag", [("text", f"{DS_CALLS} is a tag")]),
    ("gemma", "<|channel>thought\nHm.\n<channel|>Yes.\n", [("reasoning", "Hm."), ("text", "Yes.\n")]),
    ("gemma", "<|channel>thought\n<channel|>Yes<channel|>", [("text", "Yes")]),
    ("gemma", "thought <|tool_call> is a tag", [("text", "thought <|tool_call> is a tag")]),
    (
        "gemma",
        'Look.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:get-time{}<tool_call|>',
        [("text", "Look."), *call(OSLO), *call("{}", "get-time")],
    ),
    (
        "gemma",
        '<|channel>thought\nHm.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>made up',
        [("reasoning", "Hm."), *call(OSLO)],
    ),
    (
        "gemma",
        '<|tool_call>call:weather{a:[1,-2.5e3,{b:true},[]],c:None,d:<|"|>"},\n<tool_call|><|"|>}<tool_call|>',
        call('{"a": [1, -2.5e3, {"b": true}, []], "c": null, "d": "\\"},\\n<tool_call|>"}'),
    ),
    (
        "gemma",
        '<|tool_call>call:weather{ <|"|>a:b<|"|>: Oslo , "c": "d,e",}<tool_call|>',
        call('{"a:b": "Oslo", "c": "d,e"}'),
    ),
    ("gemma", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>', call(OSLO)),
    ("gemma", "<|tool_call>call:weather{days:12<tool_call|>So", [*call('{"days": 12}'), ("text", "So")]),
]
NEXT = "<|end|><|start|>assistant"
TO_WEATHER = "<|channel|>commentary to=functions.weather"
JSON_CALL = f"<tool_call>\n{NAMED}\n</tool_call>"
EXAMPLES += [
    ("qwen", f"<think>Go.\n{JSON_CALL}", [("reasoning", "Go."), *call(OSLO)]),
    ("qwen", f"<think>{JSON_CALL} Or not.", [("reasoning", f"{JSON_CALL} Or not.")]),
    ("qwen", f"```py\nx\n{JSON_CALL}", [("text", "```py\nx"), *call(OSLO)]),
    ("qwen", f"<tool_call>\n```json\n{NAMED}\n```\n</tool_call>", call(OSLO)),
    ("qwen", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>', call(OSLO)),
    ("xml", xml(city="Oslo", days=1).replace("</parameter>\n", ""), call('{"city": "Oslo", "days": 1}')),
    ("xml", xml(city="Oslo").replace("</function>\n", "") + xml(), [*call(OSLO), *call("{}")]),
    ("xml", xml(city="Oslo").replace("</parameter>", "</function>"), call(OSLO)),
    ("xml", xml(city="a</parameter>b").replace("\n</parameter>", ""), call('{"city": "a</parameter>b"}')),
    ("xml", xml(city="a\n</parameter>\nb", days=1), call('{"city": "a\\n</parameter>\\nb", "days": 1}')),
    ("xml", xml(city=xml(days=1)), call(json.dumps({"city": xml(days=1)}))),
    ("xml", xml(city="a") + "\nSee </parameter>.", [*call('{"city": "a"}'), ("text", "See </parameter>.")]),
    ("xml", xml(tags="('a', True, None)"), call('{"tags": ["a", true, null]}')),
    ("xml", f"<tool_call>\n<function=weather>\n{OSLO}\n</function>\n</tool_call>", call(OSLO)),
    ("harmony", "Hello.", [("text", "Hello.")]),
    ("harmony", "<|channel|>final Hello.", [("text", "Hello.")]),
    ("harmony", f"<|channel|>analysis Hm.{NEXT}{TO_WEATHER}json<|message|>{OSLO}", [("reasoning", "Hm."), *call(OSLO)]),
    ("harmony", f"{TO_WEATHER}<|message|><|call|>", call("{}")),
    ("harmony", TO_WEATHER, call("{}")),
    ("harmony", "<|channel|>analysis to=python code<|message|>1 + 1<|call|>", [("reasoning", "1 + 1")]),
    ("harmony", "<|channel|>commentary to=browser.open<|message|>{}", [("reasoning", "{}")]),
    ("gemma", "<|tool_call>call:acme:files.weather(city='Oslo')<tool_call|><tool_call|>", call(OSLO)),
]
EXAMPLES += [
    (family, text, [("text", text)])
    for family, text in [
        ("xml", "Write <function=weather> to open a call."),
        ("xml", "Write `<function=weather></function>`, as one does."),
        ("xml", f"So:\n~~~xml\n{xml(city='```')}\n~~~"),
        ("xml", xml().replace("weather", "Ann")),
        ("qwen", f"So:\n````\n```\n{JSON_CALL}\n````\nDone."),
        ("granite", '<|tool_call|>[{"name": "Ann", "arguments": {}}]'),
        ("r1", f"So:\n```\n{deepseek(fenced('weather', OSLO))}\n```"),
        ("gemma", "<|tool_call>call:Ann{}<tool_call|>"),
    ]
]


@pytest.mark.parametrize(("family", "text", "expected"), EXAMPLES)
def test_written_examples_parse_however_they_are_cut(family, text, expected):
    assert parse(family, text) == expected  # a character at a time
    for cut in range(len(text)):
        assert parse(family, [text[:cut], text[cut:]]) == expected


def cut_up(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("family", FORMATS)
@seeded
@given(data=st.data())
def test_damaged_text_parses_the_same_however_it_is_cut(family, data):
    examples = [text for owner, text, _ in EXAMPLES if owner == family]
    text = "".join(data.draw(st.lists(st.sampled_from(examples), min_size=1, max_size=3)))
    scraps = st.text('<>{}[]",:\\ \né', max_size=2)
    text = "".join(piece[data.draw(st.integers(0, 1)) :] + data.draw(scraps) for piece in cut_up(data, text))
    whole = parse(family, [text])
    assert parse(family, cut_up(data, text)) == parse(family, text) == whole
    for before, (kind, _) in zip([("", ""), *whole], whole, strict=False):
        assert kind != "arguments" or before[0] == "call"


@seeded
@given(city=st.text(), days=st.integers(), tags=st.lists(st.text('ab"\\{]<é\n')), data=st.data())
def test_any_arguments_come_through_whole(city, days, tags, data):
    arguments = {"city": city, "days": days, "tags": tags}
    named = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=False)
    for family, text in {
        "granite": f"<|tool_call|>[{named}]",
        "qwen": f"<tool_call>\n{named}\n</tool_call>",
        "xml": xml(city=city, days=days, tags=json.dumps(tags)),
        "harmony": f"<|channel|>commentary to=functions.weather<|message|>{json.dumps(arguments)}",
        "r1": deepseek(fenced("weather", json.dumps(arguments))),
        "v3.1": deepseek(f"weather{DS_SEPARATOR}{json.dumps(arguments)}"),
        "gemma": f"<|tool_call>call:weather{gemma(arguments)}<tool_call|>",
    }.items():
        [name, (_, written)] = parse(family, cut_up(data, text))
        assert (name, json.loads(written)) == (("call", "weather"), arguments)


KEYS = st.text("ab_- é", min_size=1).map(lambda key: f"k{key}k")
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a"\\{]<|,:\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3), data=st.data())
def test_gemmas_nested_values_become_json_and_no_part_of_them_does(arguments, data):
    text = f"<|tool_call>call:weather{gemma(arguments)}"
    [_, (_, written)] = parse("gemma", cut_up(data, text))
    assert json.loads(written) == arguments
    [_, (_, part)] = parse("gemma", text[: data.draw(st.integers(text.index("{") + 1, len(text) - 1))], cut=True)
    with pytest.raises(json.JSONDecodeError):
        json.loads(part)


@seeded
@given(text=st.text("abc", max_size=20), stops=st.lists(st.text("abc", min_size=1, max_size=4)), data=st.data())
def test_text_ends_at_the_first_stop_string_to_be_complete(text, stops, data):
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    watcher, kept = StopStrings(stops), ""
    for piece in cut_up(data, text):
        kept += "" if watcher.found else watcher.push(piece)
    assert kept + watcher.flush() == (text[: min(ends)[1]] if ends else text)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"city": "Os'),
        ("xml", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Os"),
        ("v3.1", f"{DS_CALLS}{DS_CALL}weather{DS_SEPARATOR}{OSLO[:-4]}"),
        ("gemma", f"<|tool_call>call:weather{{city:{QUOTE}Os"),
    ],
)
def test_arguments_stream_before_the_call_ends(family, text):
    pieces = FORMATS[family].start("", Chat([], TOOLS)).reader.feed(text)
    assert "".join(text for kind, text in pieces if kind == "arguments") == '{"city": "Os'


def test_a_prompt_can_open_the_reasoning():
    assert parse("qwen", "Hm.\n</think>\n\nYes", "assistant\n<think>\n") == [("reasoning", "Hm."), ("text", "Yes")]
    assert FORMATS["qwen"].start("<think>\n", Chat([], begun="It")).suffix == "\n</think>\n\nIt"
    opened = "<tool_response|><|channel>thought\n"
    assert parse("gemma", "Hm.<channel|>Yes", opened) == [("reasoning", "Hm."), ("text", "Yes")]
    assert parse("gemma", "Yes", opened + "<channel|>") == parse("v3.1", "Yes", "</think>") == [("text", "Yes")]
    assert FORMATS["gemma"].start(opened, Chat([], begun="It")).suffix == "<channel|>It"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/Release"}, "3.10", "3.10"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/Release"}, {"description": "A release."}]}, "3", "3"),
        ({"anyOf": [{"$ref": "#/$defs/Release"}, {"type": "null"}]}, "3.10", "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/Release"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "array"]}, "[INFO] Started [1]", "[INFO] Started [1]"),
        ({"type": "object"}, "{'a': False}", {"a": False}),
        ({"$ref": "#/properties/city"}, "1", 1),
        ({"$ref": "#/nowhere/0", "type": 7}, "a", "a"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, written, value):
    tool = Tool("weather", None, {"properties": {"city": schema}, "$defs": {"Release": {"type": "string"}}})
    assert parse("xml", xml(city=written), tools=[tool]) == call(json.dumps({"city": value}))


def test_a_header_that_is_cut_in_its_role_says_nothing():
    assert parse("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assi") == [("reasoning", "Hm.")]


def test_without_tools_a_call_is_text():
    assert parse("qwen", f"<tool_call>{NAMED}", tools=[]) == [("text", f"<tool_call>{NAMED}")]


HISTORY = [
    Turn("user", "Go"),
    Turn("assistant", "Look.", "Hm.", [Call("1", "f", {}), Call("2", "g", {"a": "é"})]),
    Turn("tool", "two", call_id="2"),
    Turn("tool", "one", call_id="1"),
    Turn("system", "Be brief."),
]


def test_granite_gets_its_calls_back_as_it_wrote_them():
    _, asked, result, *_ = FORMATS["granite"].messages(Chat(HISTORY))
    written = '[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {"a": "é"}}]'
    assert asked["content"] == f"Look.<|tool_call|>{written}"
    assert result["role"] == "tool_response"


def test_harmony_gets_each_call_followed_by_its_result():
    user, first, one, second, two = FORMATS["harmony"].messages(Chat(HISTORY[:-1]))
    assert [message["content"] for message in (user, first, one, two)] == ["Go", "", "one", "two"]
    assert [message["tool_calls"][0]["function"]["name"] for message in (first, second)] == ["f", "g"]
    assert first["thinking"] == "Hm.\n\nLook."
    variables = FORMATS["harmony"].variables(Chat([], TOOLS, effort="max"))
    assert (variables["reasoning_effort"], variables["tools"][0]["function"]["description"]) == ("high", "")


def test_qwen35_gets_a_user_turn_where_there_is_none():
    assert [message["role"] for message in FORMATS["xml"].messages(Chat(HISTORY[-1:]))] == ["system", "user"]


def test_qwen35_gets_only_objects_as_arguments():
    _, asked = FORMATS["xml"].messages(Chat([HISTORY[0], Turn("assistant", calls=[Call("1", "f", "{")])]))
    assert asked["tool_calls"][0]["function"]["arguments"] == {}


@pytest.mark.parametrize("family", ["xml", "harmony", "v3.1"])
@pytest.mark.parametrize("place", range(1, 6))
def test_a_late_system_turn_leaves_the_earlier_prompt_and_its_reasoning_alone(family, place):
    turns = [*HISTORY[:-1], Turn("assistant", "Done.")]
    plain, told = (
        FORMATS[family].messages(Chat(each)) for each in (turns, [*turns[:place], HISTORY[-1], *turns[place:]])
    )
    [(index, message)] = [(index, message) for index, message in enumerate(told) if message not in plain]
    assert message["content"].endswith("<system>\nBe brief.\n</system>")
    assert told[:index] == plain[:index]
    assert len(told) == len(plain) + (place == len(turns))


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("r1", deepseek(fenced("f", "{}"), fenced("g", '{"a": "é"}'), between="\n")),
        ("v3.1", deepseek(f"f{DS_SEPARATOR}{{}}", f'g{DS_SEPARATOR}{{"a": "é"}}')),
    ],
    ids=["r1", "v3.1"],
)
def test_deepseek_is_told_its_tools_and_gets_its_calls_back_as_it_wrote_them(family, written):
    system, _, asked, *results = FORMATS[family].messages(Chat([HISTORY[-1], *HISTORY[:-1]], TOOLS))
    assert system["content"].startswith("Be brief.\n\n## Tools")
    assert all(part in system["content"] for part in ("### weather", json.dumps(TOOLS[0].parameters), DS_CALLS))
    assert (asked["content"], "tool_calls" in asked, len(results)) == (f"Look.{written}", False, 2)


def test_deepseeks_templates_get_what_they_read():
    assert format_of(f"{DS_CALLS} {{{{ tools }}}}").messages(Chat(HISTORY[:1], TOOLS)) == [
        {"role": "user", "content": "Go"}
    ]
    assert [FORMATS["v3.1"].variables(Chat([], effort=effort)).get("thinking") for effort in (None, "none", "low")] == [
        None,
        False,
        True,
    ]
    [asked] = FORMATS["v3.1"].messages(Chat([Turn("assistant", calls=[Call("1", "f", {"a": "</think>"})])]))
    assert "</think>" not in asked["content"]
    assert json.loads(parse("v3.1", asked["content"])[1][1]) == {"a": "</think>"}


def test_gemma_gets_calls_results_and_the_answer_as_one_message():
    _, asked, again = FORMATS["gemma"].messages(Chat([*HISTORY[:4], Turn("assistant", "Done."), Turn("user", "Good")]))
    assert asked["tool_responses"] == [{"name": "g", "response": "two"}, {"name": "f", "response": "one"}]
    assert (asked["reasoning_content"], asked["content"], again["content"]) == ("Hm.\n\nLook.", "Done.", "Good")


@pytest.mark.parametrize("template", ["{{ tools }}", "<|tool_calls_section_begin|>"])
def test_other_forms_are_not_taken_for_known_ones(template):
    assert not format_of(template).has_tools
