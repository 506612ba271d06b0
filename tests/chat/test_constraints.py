"""Whatever a model writes under a grammar is read back as what was asked for. jsonschema is the oracle."""

import itertools
import json
import random
import re
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from tests.chat.forms import QUOTE, merged
from tests.chat.schemas import random_schema
from tests.chat.test_families import FAMILIES, Family
from tests.checkpoints import write_checkpoint, write_tokenizer
from tests.engine.helpers import load_on_cpu
from warpsmith.chat.formats import Chat, Output, Tool, Turn
from warpsmith.chat.model import ChatModel
from warpsmith.checkpoint.tokenizer.huggingface import read_tokenizer
from warpsmith.errors import ArgumentError

GRANITE = Family(
    "<|tool_call|>",
    ["<|tool_call|>"],
    "",
    "",
    '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Tromsø"}}]',
)
WITH_TOOLS = FAMILIES | {"granite": GRANITE}
HI = [Turn("user", "Hi")]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("get_weather", None, CITY, strict=True)
# Tokens of several bytes, which cross the grammar's terminals and tempt the model to write tags in a value.
WORDS = [
    "</parameter>",
    "\n</",
    "<function=",
    "<parameter=",
    "</function>",
    '"}',
    '":',
    '",',
    ">\n",
    "null",
    "12",
    "```",
]
SIZE = 304


def model_of(folder, family, *, spelled=False):
    """With `spelled`, the family's markers are not tokens."""
    template = f"{{# {family.signs} #}}{{{{ messages[0].content }}}}{family.opening}"
    tokenizer = read_tokenizer(write_tokenizer(folder, chat_template=template))
    backend = tokenizer.vocabulary.backend
    backend.add_special_tokens(["<|stop|>", *([] if spelled else family.special)])
    backend.add_tokens(WORDS)
    model = ChatModel(tokenizer, SimpleNamespace(vocabulary=SIZE, end_tokens={backend.token_to_id("<|stop|>")}), 4000)
    model.family = family
    return model


@pytest.fixture(
    scope="module",
    params=[*((name, "tokens") for name in WITH_TOOLS), ("qwen3.5", "spelled"), ("granite", "spelled")],
    ids="-".join,
)
def model(request, tmp_path_factory):
    name, kind = request.param
    return model_of(tmp_path_factory.mktemp("model"), WITH_TOOLS[name], spelled=kind == "spelled")


def allowed_after(sequence, answer):
    allowed = np.full(SIZE // 8, 0xFF, np.uint8)
    for constraint in sequence.constraints:
        constraint.restrict(answer, allowed)
    return np.unpackbits(allowed, bitorder="little")


def write(model, chat, script="", seed=0, limit=600):
    """The pieces from a model that follows `script` while it may, and then draws at random. None if it is cut."""
    answer = model.prepare_chat(chat, {"max_tokens": limit})
    sequence, chance, pieces = answer.sequence, random.Random(seed), []
    wanted = model.tokenizer.encode(script, special=False)
    spellings = [model.tokenizer.token_bytes(token, True) for token in range(SIZE)]
    weights = np.array([30 if len(text) > 1 or text in b'"]},' else 1 for text in spellings])
    while not answer.ending:
        if chance.random() < 0.1:  # as drafts do, which may be allowed or not
            allowed_after(sequence, sequence.answer + chance.choices(range(SIZE), weights, k=2))
        allowed = allowed_after(sequence, sequence.answer)
        if not wanted and chance.random() < 0.05:
            wanted = model.tokenizer.encode(chance.choice(model.family.special), special=False)
        if not (wanted and allowed[token := wanted.pop(0)]):
            wanted, [token] = [], chance.choices(range(SIZE), (weights * allowed).tolist())
        sequence.append(token, None)
        pieces += answer.push(token)
    return None if answer.ending == "length" else merged(pieces)


def calls_in(pieces):
    return [(name, json.loads(text)) for (kind, name), (_, text) in itertools.pairwise(pieces) if kind == "call"]


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"]))


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 18), marks=pytest.mark.slow)])
def test_a_forced_call_is_to_an_offered_tool_with_valid_arguments(model, seeds):
    finished = 0
    for seed in seeds:
        schemas = {name: random_schema(f"{model.family.signs} {name} {seed}") for name in ("f", "f_2")}
        tools = [Tool(name, None, schema, strict=True) for name, schema in schemas.items()]
        if pieces := write(model, Chat(HI, tools, must_call=True, one_call=seed % 3 > 0), model.family.reasoning, seed):
            finished += 1
            assert {kind for kind, _ in pieces} - {"reasoning"} == {"call", "arguments"}, pieces
            for name, arguments in calls_in(pieces):
                validate(arguments, schemas[name])
    assert finished >= len(seeds) // 3


@pytest.mark.parametrize("asked", [{"must_call": True}, {}, {"output": Output(CITY)}], ids=["forced", "auto", "schema"])
def test_the_familys_own_call_is_allowed_after_its_reasoning(model, asked):
    family = model.family
    call = family.call.removesuffix("<|call|>").removesuffix("<|tool_response>")
    pieces = write(model, Chat(HI, [WEATHER], **asked), family.reasoning + call + "<|stop|>")
    assert pieces[:-2] == ([("reasoning", "Hm.")] if family.reasoning else [])
    assert calls_in(pieces) == [("get_weather", {"city": "Tromsø"})]


def test_strict_tools_leave_text_free_and_put_a_wrong_call_right(model):
    family, chat = model.family, Chat(HI, [WEATHER], one_call=True)
    assert write(model, chat, family.reasoning + family.answer + "<|stop|>")[-1] == ("text", "Hé")
    for wrong in family.call.replace("city", "town"), family.call.replace("get_weather", "Ann"):
        pieces = next(filter(None, (write(model, chat, family.reasoning + wrong, seed) for seed in range(9))))
        [(name, arguments)] = calls_in(pieces)
        validate(arguments, CITY)
        assert name == "get_weather"


def test_a_schema_or_regex_starts_after_the_reasoning(model):
    family = model.family
    begun = family.reasoning + family.answer.removesuffix("Hé")
    *before, (kind, text) = write(model, Chat(HI, output=Output(regex=r"\d{3}/(é|x)")), begun + "Hé")
    assert (before, kind) == ([("reasoning", "Hm.")] if family.reasoning else [], "text")
    assert re.fullmatch(r"[0-9]{3}/(é|x)", text)
    assert write(model, Chat(HI, output=Output(CITY)), begun + '{"city": "é"}<|stop|>')[-1] == ("text", '{"city": "é"}')


@pytest.mark.parametrize("output", [None, Output(regex="[a-z]")])
@pytest.mark.parametrize("budget", [0, 40, 41])
def test_reasoning_is_closed_at_its_budget_and_between_characters(model, budget, output):
    family = model.family
    if not family.reasoning:
        assert not model.prepare_chat(Chat(HI, thinking_budget=budget), {}).sequence.constraints
        return
    answer = model.prepare_chat(Chat(HI, thinking_budget=budget, output=output), {"max_tokens": 200})
    wanted, pieces = model.tokenizer.encode(family.reasoning.replace("Hm.", "é" * 500), special=False), []
    while not answer.ending and not any(kind == "text" for kind, _ in pieces):
        allowed = allowed_after(answer.sequence, answer.sequence.answer)
        choices = [*wanted[:1], *model.tokenizer.encode("f<|message|>a", special=False), allowed.argmax()]
        token = int(next(token for token in choices if allowed[token]))
        wanted = wanted[1:] if [token] == wanted[:1] else []
        answer.sequence.append(token, None)
        pieces += answer.push(token)
        if not wanted and allowed.all():
            break
    thought = "".join(text for kind, text in pieces if kind == "reasoning")
    assert set(thought) <= {"é"}
    assert max(budget - 32, 0) <= len(thought.encode()) <= budget + 1
    assert answer.ending is None


@pytest.mark.parametrize(
    ("asked", "why"),
    [
        ({"output": Output({"type": "array", "uniqueItems": True})}, "the schema cannot be enforced: .*uniqueItems"),
        ({"output": Output({"not": {}, "x-guidance": {"lenient": True}})}, "the schema cannot be enforced: .*not"),
        ({"output": Output({"type": "integer", "minimum": 3, "maximum": 2})}, "Unsatisfiable"),
        ({"output": Output({"$ref": "other.json"})}, "the schema cannot be enforced"),
        ({"output": Output(regex="(?=a)b")}, "the regex cannot be enforced: .*look-around"),
        ({"output": Output(regex="a)|(b")}, "the regex cannot be enforced"),
        ({"output": Output(regex="a?" * 9000)}, "at most 16384 characters"),
        ({"output": Output({"enum": [f"{pow(3, at, 2**127 - 1):x}" for at in range(40_000)]})}, "too big"),
        ({"output": Output({"enum": {1, 2}})}, "only what JSON can"),
        ({"output": Output({"required": [*map(str, range(1001))]})}, "over 1000 properties"),
        ({"output": Output(CITY, "a")}, "not both"),
        ({"output": Output(CITY), "begun": "{"}, "has begun"),
        ({"tools": [Tool("f", None, {"properties": {"a": {"format": "colour"}}}, True)]}, "the tool f .*colour"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(tmp_path, asked, why):
    with pytest.raises(ArgumentError, match=why):
        model_of(tmp_path, FAMILIES["qwen3.5"]).prepare_chat(Chat(HI, **asked), {})


def test_200_strict_tools_are_within_the_limits(tmp_path):
    def tool(at):
        properties = {f"argument_{at}_{place}": {"type": "string"} for place in range(12)}
        return Tool(f"tool_{at}", None, {"properties": properties, "required": list(properties)}, strict=True)

    chat = Chat(HI, list(map(tool, range(200))), must_call=True)
    assert model_of(tmp_path, FAMILIES["qwen3.5"]).prepare_chat(chat, {}).sequence.constraints


def test_a_grammar_that_leads_nowhere_fails_only_its_own_request(tmp_path):
    engine = load_on_cpu(write_checkpoint(tmp_path), ahead=True)
    endless = {
        "type": "array",
        "prefixItems": [{"$ref": "#/$defs/a"}],
        "minItems": 1,
        "$defs": {"a": {"$ref": "#/$defs/a"}},
    }
    bad, good = (engine.chat_model.prepare_text("A", {}, output=Output(each)) for each in (endless, {"const": 12}))
    engine.core.add(bad.sequence, good.sequence)
    engine.core.step_until(lambda: bad.sequence.finish_reason and good.sequence.finish_reason)
    assert (bad.sequence.finish_reason, engine.tokenizer.decode(good.sequence.answer)) == ("error", "12")
    with pytest.raises(ArgumentError, match="cannot be enforced further"):
        list(map(bad.push, bad.sequence.answer))


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_a_long_chain_of_references_does_not_overflow_the_stack(tmp_path, family):
    def forced(length):
        links = {f"{at}": {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(length)}
        schema = {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}
        return Chat(HI, [Tool("f", None, schema, strict=True)], must_call=True)

    model = model_of(tmp_path, FAMILIES[family])
    assert model.prepare_chat(forced(1600), {}).sequence.constraints
    with pytest.raises(ArgumentError, match="over 5000 objects"):
        model.prepare_chat(forced(1700), {})


def test_a_rejected_draft_leaves_no_trace_in_the_mask(tmp_path):
    model = model_of(tmp_path, FAMILIES["qwen3"])
    members = {"a": {"type": "string"}, "b": {"type": "string"}}
    schema = {"properties": members, "type": "object", "additionalProperties": False}
    used, fresh = (model.prepare_text("A", {}, output=Output(schema)).sequence for _ in range(2))
    draft, real = (model.tokenizer.encode(f'{{"{key}":"x', special=False) for key in "ba")
    allowed_after(used, draft)
    assert (allowed_after(used, real) == allowed_after(fresh, real)).all()


def test_a_draft_that_leads_nowhere_fails_only_an_answer_that_takes_it(tmp_path):
    model = model_of(tmp_path, FAMILIES["qwen3"])
    endless = {"$ref": "#/$defs/a"}
    schema = {"type": "object", "properties": {"a": endless, "b": {"const": 1}}, "$defs": {"a": endless}}
    used, fresh, taken = (model.prepare_text("A", {}, output=Output(schema)).sequence for _ in range(3))
    draft, real = (model.tokenizer.encode(text, special=False) for text in ('{"a":', '{"b":1}'))
    [end] = used.end_tokens
    for sequence in used, taken:
        assert allowed_after(sequence, draft).nonzero()[0].tolist() == [end]
    for length in range(len(real) + 1):
        assert (allowed_after(used, real[:length]) == allowed_after(fresh, real[:length])).all()
    used.tokens += [*real, end]
    taken.tokens += [*draft, end]
    assert (used.finish_reason, taken.finish_reason) == ("stop", "error")


def test_a_bare_string_may_have_a_great_length_limit(tmp_path):
    schema = {"properties": {"city": {"type": "string", "minLength": 1, "maxLength": 100_000}}}
    family, text = FAMILIES["qwen3.5"], "<b>Tromsø</b>\n</par"
    script = family.reasoning + family.call.replace("Tromsø", text) + "<|stop|>"
    pieces = write(model_of(tmp_path, family), Chat(HI, [Tool("get_weather", None, schema, strict=True)]), script)
    assert calls_in(pieces) == [("get_weather", {"city": text})]


def test_a_tool_that_is_not_strict_is_held_to_as_much_as_can_be(model):
    tags = {"type": "array", "uniqueItems": True, "items": {"type": "boolean"}}
    lenient = {"properties": {"tags": tags}, "required": ["tags"], "additionalProperties": False}
    tools = [Tool("f", None, lenient), Tool("g", None, {"properties": {"a": {"type": "string", "pattern": "(?=a)"}}})]
    for name in "fg":
        chat = Chat(HI, tools, must_call=True, named_tool=name, one_call=True)
        pieces = next(filter(None, (write(model, chat, model.family.reasoning, seed) for seed in range(9))))
        [(called, arguments)] = calls_in(pieces)
        assert called == name
        assert name == "g" or all(isinstance(tag, bool) for tag in arguments["tags"])


def test_gemma_keeps_its_own_form_in_nested_values(tmp_path):
    stops = {"type": "array", "items": {"$ref": "#/$defs/Stop"}}
    schema = {"properties": {"stops": stops, "Days": {"type": "integer"}}, "$defs": {"Stop": CITY}}
    call = f"<|tool_call>call:f{{Days:2,stops:[{{city:{QUOTE}a}}{QUOTE}}},{{city:{QUOTE}{QUOTE}}}]}}<tool_call|>"
    chat = Chat(HI, [Tool("f", None, schema, strict=True)])
    pieces = write(model_of(tmp_path, FAMILIES["gemma4"]), chat, call + "<|stop|>")
    assert calls_in(pieces) == [("f", {"Days": 2, "stops": [{"city": "a}"}, {"city": ""}]})]


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.slow)])
def test_a_random_models_finished_answers_validate(tmp_path, count):
    """It runs ahead, and its cache is so small that requests are preempted."""
    engine = load_on_cpu(write_checkpoint(tmp_path), ahead=True, context=256, cache_tokens=40 * count)
    model, schemas = engine.chat_model, [random_schema(seed) for seed in range(count)]
    closers = dict.fromkeys(engine.tokenizer.encode('"]},', special=False), 4)
    options = {"temperature": 1.0, "max_tokens": None, "logit_bias": closers}
    sequences = [
        model.prepare_text("JSON:", options | {"seed": seed}, output=Output(schema)).sequence
        for seed, schema in enumerate(schemas)
    ]
    engine.core.add(*sequences)
    engine.core.step_until(lambda: all(sequence.finish_reason for sequence in sequences))
    finished = [pair for pair in zip(sequences, schemas, strict=True) if pair[0].finish_reason != "length"]
    for sequence, schema in finished:
        validate(json.loads(engine.tokenizer.decode(sequence.answer)), schema)
    print(f"{len(finished)} of {count} finished")
    assert len(finished) > 0.8 * count
