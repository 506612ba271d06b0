"""`Engine` as programs use it: batches, stop strings, tools, coroutines, tokens and pickles."""

import asyncio
import json
import pickle
import re
import shutil
import sys
import time
from typing import Literal

import pytest
import transformers
from pydantic import BaseModel

from tests.chat.helpers import scripted
from tests.checkpoints import edit_json, write_checkpoint
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of, record_steps
from tests.server.helpers import ANTHROPIC_TOOLS, CHAT_TOOLS, HELLO, RESPONSES_TOOLS
from warpsmith import progress
from warpsmith.errors import ArgumentError, NumericalError

# It shows all that it is given. The comment makes it one of Qwen's.
ECHO = "{# <tool_call> <think> #}{{ {'messages': messages, 'tools': tools, 'mood': mood | default(none)} | tojson }}"
CALL = '<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
SHORT = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "ahead"])
def engine(folder, request):
    return load_on_cpu(folder, ahead=request.param, cache_tokens=2048)


@pytest.fixture(scope="module")
def echo_folder(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("echo") / "model")
    edit_json(copy / "tokenizer_config.json", chat_template=ECHO)
    return copy


def conversations(count):
    return [[{"role": "user", "content": f"Question {index}" * (1 + index % 3)}] for index in range(count)]


def given(engine):
    """What the template was last given."""
    return json.loads(engine.core.prompts[-1].rpartition("}")[0] + "}")


def test_a_list_of_conversations_is_one_batch_with_the_lone_answers(engine, monkeypatch):
    lone = [engine.chat(one, **SHORT) for one in conversations(4)]
    steps = record_steps(engine, monkeypatch)
    together = engine.chat(conversations(4), **SHORT)
    assert [(done.text, done.token_ids) for done in together] == [(done.text, done.token_ids) for done in lone]
    assert max(len(step.decodes) for step in steps) == 4
    assert_idle(engine)


def test_a_batch_longer_than_the_engine_holds_keeps_its_order(folder):
    engine = scripted(folder, "Yes")
    prompts = ["x" * (1 + index % 7) for index in range(700)]
    dones = engine.generate(prompts, stop="s")
    assert [(done.prompt_tokens, done.text) for done in dones] == [(len(prompt), "Ye") for prompt in prompts]


def test_a_bad_conversation_is_named_and_nothing_runs(folder):
    engine = scripted(folder)
    with pytest.raises(ArgumentError, match=r"^conversation 1: messages\[0\] has no content"):
        engine.chat([HELLO, [{"role": "user"}]])
    assert not engine.core.prompts


def test_a_content_that_is_no_string_is_never_printed_as_python(folder):
    engine = scripted(folder)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    odd = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]
    assert engine.tokenize(odd) == engine.tokenize([{"role": "assistant", "content": ""}, *HELLO])
    for content in (None, [{"type": "image_url", "image_url": {"url": "cat.png"}}]):
        with pytest.raises(ArgumentError, match=r"^messages\[0\].content is"):
            engine.chat([{"role": "user", "content": content}])


def test_chats_run_to_the_end_and_generate_stops_at_64(folder):
    engine = scripted(folder, script := "word " * 40)
    assert engine.chat(HELLO).text == "".join(engine.stream(HELLO)) == script
    assert engine.generate(["Hi"])[0].text == script[:64]


@pytest.mark.parametrize("stop", ["øe", ["never", "øe", "th"]])
def test_a_stop_string_ends_the_text_wherever_the_engine_has_got_to(folder, stop):
    engine = scripted(folder, "one twøe three")
    for done in (engine.chat(HELLO, stop=stop), *engine.generate(["Hi"], stop=stop)):
        assert (done.text, done.finish_reason, engine.detokenize(done.token_ids)) == ("one tw", "stop", "one twøe")
    assert "".join(engine.stream(HELLO, stop=stop)) == "one tw"


def test_a_stop_string_frees_the_engine_and_cuts_the_log_probabilities(engine, monkeypatch):
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 0, "temperature": 2, "seed": 1}
    [whole] = engine.generate(["Hi"], **options)
    stop = re.search("[a-zA-Z]", whole.text)[0]
    steps = record_steps(engine, monkeypatch)
    [done] = engine.generate(["Hi"], stop=stop, **options)
    assert done.text == whole.text.partition(stop)[0]
    assert len(done.logprobs) == len(done.token_ids) >= len(steps) - 1
    assert_idle(engine)


class Place(BaseModel):
    city: Literal["Oslo", "Tromsø"]


class Forecast(BaseModel):
    place: Place
    is_it_going_to_rain_at_any_time_tomorrow: bool  # too long for the 64 tokens of an ordinary prompt


def test_a_pydantic_model_gives_an_instance_unless_the_answer_is_cut(folder):
    engine = load_on_cpu(folder)
    dones = [engine.chat(HELLO, schema=Place), *engine.generate(["Hi"], schema=Forecast)]
    for done, model in zip([*dones, pickle.loads(pickle.dumps(dones[0]))], (Place, Forecast, Place), strict=True):
        assert done.parsed == model.model_validate_json(done.text)
    assert engine.chat(HELLO, schema=Forecast, max_tokens=9).parsed is None
    assert engine.chat(HELLO, schema={"const": 123}, stop="3").parsed is None
    for schema in {"const": 123}, {"const": [1, 3]}:
        assert engine.chat(HELLO, schema=schema, stop_token_ids=engine.tokenize("3")[-1:]).parsed is None


def test_a_dict_gives_json_and_a_regex_only_text(engine):
    assert engine.chat(HELLO, schema={"const": {"a": [1]}}).parsed == {"a": [1]}
    [done] = engine.generate(["Hi"], regex=r" \d{3}")
    assert (bool(re.fullmatch(r" \d{3}", done.text)), done.parsed) == (True, None)
    assert "".join(engine.stream(HELLO, regex="yes|no")) in ("yes", "no")


def test_reasoning_is_left_out_of_what_is_parsed(echo_folder):
    done = scripted(echo_folder, '<think>\nHm.\n</think>\n\n{"city": "Oslo"}').chat(HELLO, schema=Place)
    assert done.parsed == Place(city="Oslo")


def test_a_forced_call_has_arguments_of_the_functions_types(echo_folder):
    def switch(on: bool, room: Literal["hall", "attic"]): ...

    [call] = load_on_cpu(echo_folder).chat(HELLO, tools=[switch], tool_choice=switch).tool_calls
    assert (call.name, type(call.arguments["on"]), call.arguments["room"] in ("hall", "attic")) == (
        "switch",
        bool,
        True,
    )


def get_weather(city: str):
    """Get the current weather in a city."""


@pytest.mark.parametrize("tools", [CHAT_TOOLS, RESPONSES_TOOLS, ANTHROPIC_TOOLS, [get_weather]])
def test_a_round_of_calls(echo_folder, tools):
    engine = scripted(echo_folder, "<think>\nTwo.\n</think>\n\nI will look.\n" + "\n".join(map(CALL.format, "AB")))
    done = engine.chat(HELLO, tools=tools, chat_template_kwargs={"mood": "calm"})
    assert [(call.name, call.arguments) for call in done.tool_calls] == [("get_weather", {"city": c}) for c in "AB"]
    [function] = (tool["function"] for tool in given(engine)["tools"])
    assert (function["description"], function["parameters"]["required"]) == (get_weather.__doc__, ["city"])
    assert given(engine)["mood"] == "calm"

    results = [{"role": "tool", "tool_call_id": call.id, "content": call.arguments["city"]} for call in done.tool_calls]
    engine.chat([*HELLO, json.loads(json.dumps(done.message)), *reversed(results)], tools=tools)
    _, assistant, *rest = given(engine)["messages"]
    assert assistant == done.message | {"content": "I will look.", "reasoning_content": "Two."}
    assert rest == results


def test_results_without_ids_answer_the_calls_in_order(echo_folder):
    engine = scripted(echo_folder)
    calls = [{"function": {"name": "get_weather", "arguments": text}} for text in ('{"city": "A"}', {"city": "B"})]
    engine.chat([*HELLO, {"role": "assistant", "tool_calls": calls}, *({"role": "tool", "content": c} for c in "AB")])
    _, assistant, *results = given(engine)["messages"]
    asked = {call["id"]: call["function"]["arguments"]["city"] for call in assistant["tool_calls"]}
    assert asked == {result["tool_call_id"]: result["content"] for result in results}


@pytest.mark.parametrize("value", ["[" * 300 + "]" * 300, "7" * 5000], ids=["deep", "long"])
def test_a_call_that_python_cannot_parse_is_kept_as_text(echo_folder, value):
    engine = scripted(echo_folder, CALL.format("?").replace('"?"', value), context=8192)
    assert [call.arguments for call in engine.chat(HELLO, tools=CHAT_TOOLS).tool_calls] == [f'{{"city": {value}}}']


def test_a_call_that_is_cut_or_not_offered_is_no_call(echo_folder):
    engine = scripted(echo_folder, CALL.format("Tromsø"))
    cut = engine.chat(HELLO, tools=CHAT_TOOLS, max_tokens=60)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")
    refused = engine.chat(HELLO, tools=CHAT_TOOLS, tool_choice="none")
    assert (refused.tool_calls, refused.text, given(engine)["tools"]) == ([], CALL.format("Tromsø"), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ""}, "stop is ''"),
        ({"stop": [1]}, r"stop is \[1\]"),
        ({"tools": CHAT_TOOLS[0]}, "tools is .* a list"),
        ({"tools": [{"description": "x"}]}, r"tools\[0\].name is missing"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\].name is 'a b'"),
        ({"tools": [3]}, r"tools\[0\] is 3"),
        ({"tools": CHAT_TOOLS, "tool_choice": "other"}, "tool_choice asks for other"),
        ({"tools": CHAT_TOOLS, "tool_choice": 3}, "tool_choice is 3"),
        ({"tool_choice": "required"}, "tool_choice asks for a tool"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs is 'x'"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs has messages"),
        ({"schema": "{}"}, "schema is '{}'"),
        ({"schema": {"enum": {1}}}, "schema is"),
        ({"regex": 3}, "regex is 3"),
        ({"schema": {}, "regex": "a"}, "an answer should have either"),
        ({"thinking_budget": -1}, "thinking_budget is -1"),
        ({"stops": "x"}, "stops is not an option; .* stop, "),
    ],
)
def test_bad_options_are_named(echo_folder, options, message):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        scripted(echo_folder).chat(HELLO, **options)


def test_what_a_method_cannot_honour_is_refused(engine):
    for call, name in ((lambda: engine.stream(HELLO, tools=[]), "tools"), (lambda: engine.add("Hi", stop="x"), "stop")):
        with pytest.raises(ArgumentError, match=f"^{name} is not an option"):
            call()


def test_tokens_are_those_of_transformers_even_past_the_context(folder):
    engine, oracle = scripted(folder, context=64), transformers.AutoTokenizer.from_pretrained(folder)
    for text in ("", "Tromsø", "long " * 2000):
        messages = [{"role": "user", "content": text}]
        assert engine.tokenize(messages) == oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert engine.tokenize(text) == oracle.encode(text)
        assert engine.detokenize(engine.tokenize(text)) == text
    assert engine.chat(HELLO).prompt_tokens == len(engine.tokenize(HELLO))


def test_completions_pickle_whole_and_without_the_engine(engine, echo_folder):
    running = engine.add("Hi", **SHORT)
    engine.step()
    early = pickle.loads(pickle.dumps(running))
    called = scripted(echo_folder, CALL.format("A")).chat(HELLO, tools=CHAT_TOOLS)
    for done in (
        *engine.generate(["Hi"], logprobs=2, prompt_logprobs=1, **SHORT),
        engine.chat(HELLO, **SHORT),
        running,
        called,
    ):
        copy = pickle.loads(data := pickle.dumps(done))
        fields = ("text", "token_ids", "finish_reason", "logprobs", "prompt_tokens", "cached_tokens", "tool_calls")
        assert [getattr(copy, field) for field in fields] == [getattr(done, field) for field in fields]
        assert copy.prompt_logprobs == done.prompt_logprobs
        assert not re.search(rb"(?i)tokenizer|torch|EngineCore", data)
    assert (early.token_ids, early.finish_reason) == (running.token_ids[:1], None)


def test_a_failed_completion_still_fails_after_pickling(engine):
    [done] = engine.generate(["Hi"], ignore_eos=True, max_tokens=1)
    done.sequence.failed = True
    copy = pickle.loads(pickle.dumps(done))
    assert copy.finish_reason == "error"
    with pytest.raises(NumericalError):
        _ = copy.text


def test_prompt_logprobs_are_those_of_the_logits(engine):
    [prompt] = prompts_of(9)
    [done] = engine.generate([prompt], prompt_logprobs=0, max_tokens=1)
    expected = engine.logits(prompt).log_softmax(1)[range(8), prompt[1:]]
    assert [logprob for logprob, _ in done.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_coroutines_get_the_lone_answers_in_shared_steps(engine, monkeypatch):
    chats, prompts, options = conversations(20), prompts_of(5, 9), {"max_tokens": 12, "ignore_eos": True}
    lone = [done.text for done in (*engine.chat(chats, **options), *engine.generate(prompts, **options))]

    async def streamed(messages):
        return "".join([piece async for piece in engine.astream(messages, **options)])

    async def main():
        streams = asyncio.gather(*map(streamed, chats[:5]))
        singles = asyncio.gather(*(engine.achat(one, **options) for one in chats[5:18]))
        batches = asyncio.gather(engine.achat(chats[18:], **options), engine.agenerate(prompts, **options))
        pair, continued = await batches
        return [*await streams, *(done.text for done in (*await singles, *pair, *continued))]

    steps = record_steps(engine, monkeypatch)
    assert asyncio.run(main()) == lone
    assert len(steps) < 22 * 12 / 3
    assert_idle(engine)


def test_cancelling_or_leaving_ends_the_request(engine):
    async def main():
        task = asyncio.create_task(engine.achat(HELLO, ignore_eos=True))
        stream = engine.astream(HELLO, ignore_eos=True)
        while engine.core.stats().running < 2:
            await anext(stream)
        task.cancel()
        await stream.aclose()
        await asyncio.wait([task])
        return await engine.achat(HELLO, **SHORT)

    assert asyncio.run(main()).token_ids == engine.chat(HELLO, **SHORT).token_ids
    assert_idle(engine)


def test_a_failed_step_reaches_its_coroutines_and_the_engine_goes_on(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine.core.runner, "run", lambda step: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(engine.achat(HELLO))
    assert len(asyncio.run(engine.achat(HELLO, **SHORT)).token_ids) == 6
    assert_idle(engine)


@pytest.mark.parametrize(
    ("terminal", "options", "shows"), [(True, {}, True), (True, {"progress": False}, False), (False, {}, False)]
)
def test_a_long_batch_shows_a_bar_on_a_terminal(folder, capsys, monkeypatch, terminal, options, shows):
    engine = scripted(folder, "Yes")
    step = engine.core.step
    monkeypatch.setattr(engine.core, "step", lambda: time.sleep(0.1) or step())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    engine.generate(["a", "b"], **options)
    out, err = capsys.readouterr()
    assert (out, "Answering" in err, bool(err)) == ("", shows, shows)
