"""Calls, reasoning and stop strings through the official clients, from a model that recites its answer."""

import json
import shutil

import pytest
import tokenizers
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.chat.helpers import scripted
from tests.checkpoints import edit_json
from tests.server.helpers import ANTHROPIC_TOOLS, CHAT_TOOLS, HELLO, RESPONSES_TOOLS, serving

# It shows all that it is given. The comment makes it one of Qwen's.
TEMPLATE = (
    "{# <tool_call> <think> #}{{ {'messages': messages, 'tools': tools, 'mood': mood | default(none), "
    "'thinking': enable_thinking | default(none)} | tojson }}"
)
CALL = '\n<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
SCRIPT = "<think>\nTwo cities.\n</think>\n\nI will look." + CALL.format("Tromsø") + CALL.format("東京")
CITIES = [{"city": "Tromsø"}, {"city": "東京"}]


@pytest.fixture(scope="module")
def reciting(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("tools") / "model")
    edit_json(copy / "tokenizer_config.json", chat_template=TEMPLATE)
    backend = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    backend.add_special_tokens(["<tool_call>", "</think>"])  # which decoding would leave out
    backend.save(str(copy / "tokenizer.json"))
    with serving(scripted(copy)) as client:
        yield client


@pytest.fixture
def server(reciting):
    reciting.engine.core.script = SCRIPT
    return reciting


def assert_the_template_got_the_whole_exchange(server):
    given = json.loads(server.engine.core.prompts[-1])
    assert given["tools"] == CHAT_TOOLS
    user, assistant, *results = given["messages"]
    assert user == HELLO[0]
    assert (assistant["reasoning_content"], assistant["content"]) == ("Two cities.", "I will look.")
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == CITIES
    assert results == [
        {"role": "tool", "content": "Rain", "tool_call_id": call["id"]} for call in assistant["tool_calls"]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_chat(server, stream):
    if stream:
        state = ChatCompletionStreamState()
        for chunk in server.chat(tools=CHAT_TOOLS, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        done = state.get_final_completion()
    else:
        done = server.chat(tools=CHAT_TOOLS)
    [choice] = done.choices
    assert choice.finish_reason == "tool_calls"
    assert len("Two cities.") <= done.usage.completion_tokens_details.reasoning_tokens <= len("Two cities.") + 4
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in choice.message.tool_calls]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    server.chat([*HELLO, choice.message.model_dump(), *results], tools=CHAT_TOOLS)
    assert_the_template_got_the_whole_exchange(server)


@pytest.mark.parametrize("stream", [False, True])
def test_responses(server, stream):
    asked = {"model": "any", "tools": RESPONSES_TOOLS, "store": False}
    if stream:
        with server.openai.responses.stream(input="Hello", **asked) as events:
            seen, response = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert [event.item.id for event in seen if event.type.endswith("item.done")] == [x.id for x in response.output]
        deltas = "".join(event.delta for event in seen if event.type.endswith(".delta"))
        assert deltas == 'Two cities.I will look.{"city": "Tromsø"}{"city": "東京"}'
    else:
        response = server.openai.responses.create(input="Hello", **asked)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert response.status == "completed"
    results = [{"type": "function_call_output", "call_id": x.call_id, "output": "Rain"} for x in response.output[2:]]
    server.openai.responses.create(
        input=[*HELLO, *(item.to_dict(warnings=False) for item in response.output), *results], **asked
    )
    assert_the_template_got_the_whole_exchange(server)


@pytest.mark.parametrize("stream", [False, True])
def test_messages(server, stream):
    asked = {"model": "any", "max_tokens": 500, "tools": ANTHROPIC_TOOLS}
    if stream:
        with server.anthropic.messages.stream(messages=HELLO, **asked) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(messages=HELLO, **asked)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert message.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Rain"} for block in message.content[2:]]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    server.anthropic.messages.create(messages=history, **asked)
    assert_the_template_got_the_whole_exchange(server)


def test_results_reach_the_template_in_the_order_of_their_calls(server):
    asked = server.chat(tools=CHAT_TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in reversed(asked.tool_calls)]
    server.chat([*HELLO, asked.model_dump(), *results], tools=CHAT_TOOLS)
    assert_the_template_got_the_whole_exchange(server)


def test_parallel_calls_can_be_turned_off(server):
    [choice] = server.chat(tools=CHAT_TOOLS, parallel_tool_calls=False).choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == CITIES[:1]


def test_tool_choice(server):
    assert server.chat(tools=CHAT_TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert json.loads(server.engine.core.prompts[-1])["tools"] is None

    server.engine.core.script = CALL.format("Oslo")
    message = server.chat(tools=CHAT_TOOLS, tool_choice=CHAT_TOOLS[0]).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"city": "Oslo"}')


def test_a_call_that_is_cut_short_says_so(server):
    server.engine.core.script = CALL.format("Oslo")
    message = server.anthropic.messages.create(model="any", messages=HELLO, max_tokens=45, tools=ANTHROPIC_TOOLS)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_only_the_model_finishes_a_call(server):
    server.engine.core.script = CALL.format("Oslo").partition("Oslo")[0] + "Oslo"
    length = len(server.tokenizer.encode(server.engine.core.script))
    for limit, reason, arguments in ((length, "length", '{"city": "Oslo'), (None, "tool_calls", '{"city": "Oslo"}')):
        [choice] = server.chat(tools=CHAT_TOOLS, max_tokens=limit).choices
        assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (reason, arguments)


def test_a_call_to_a_tool_that_was_not_offered_is_text(server):
    server.engine.core.script = CALL.format("Oslo").replace("get_weather", "Ann")
    [choice] = server.chat(tools=CHAT_TOOLS).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == (
        "stop",
        server.engine.core.script,
        None,
    )


def test_stop_strings_span_tokens_and_spare_the_reasoning(server):
    server.engine.core.script = "<think>é🙂!</think>café é🙂 é🙂! more"
    asked = {"model": "any", "messages": HELLO, "max_tokens": 99, "stop_sequences": ["never", "é🙂!"]}
    with server.anthropic.messages.stream(**asked) as events:
        assert "".join(events.text_stream) == "café é🙂 "
        message = events.get_final_message()
    assert (message.content[0].thinking, message.stop_reason, message.stop_sequence) == (
        "é🙂!",
        "stop_sequence",
        "é🙂!",
    )
    assert server.chat(stop="more!").choices[0].message.content.endswith(" more")


def test_parts_system_turns_and_variables_reach_the_template(server):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    extra = {"chat_template_kwargs": {"mood": "calm"}}
    server.chat([*messages, {"role": "user", "content": parts}], reasoning_effort="none", extra_body=extra)
    expected = [{"role": "system", "content": "A\n\nB"}, {"role": "user", "content": "One\nTwo"}]
    assert json.loads(server.engine.core.prompts[-1]) == {
        "messages": expected,
        "tools": None,
        "mood": "calm",
        "thinking": False,
    }


def test_an_anthropic_answer_can_be_begun(server):
    server.engine.core.script = " blue."
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert server.anthropic.messages.create(model="any", messages=messages, max_tokens=9).content[0].text == " blue."
    assert json.loads(server.engine.core.prompts[-1].removesuffix("It is"))["messages"] == HELLO
