"""The official clients against trained Granite, through the command."""

import json

import anthropic
import openai
import pytest

from tests.server.helpers import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, Client, command
from warpsmith.ops.batch import PAGE_TOKENS

pytestmark = [pytest.mark.trained, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# With no system turn the template puts today's date in the prompt, and the answers would change from day to day.
BRIEF = "Answer briefly."
USE_TOOLS = "You have tools. To use one, reply with <|tool_call|> and then a JSON list of the calls."
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = '{"temperature": "17 degrees"}'
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def server():
    with command(GRANITE, "--context", "1024", "--api-key", "sesame", key="sesame") as client:
        yield client


def chat(server, messages=FRANCE, system=BRIEF, **options):
    return server.chat([{"role": "system", "content": system}, *messages], **GREEDY | {"max_tokens": 48} | options)


def test_a_repeated_prompt_is_cached_in_whole_pages(server):
    first, again = (chat(server, system="Be kind. " * 12, max_tokens=1).usage for _ in range(2))
    assert again.prompt_tokens_details.cached_tokens == (first.prompt_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS > 0


def test_chat_whole_streamed_and_in_parts(server):
    whole = chat(server)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"

    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    *chunks, last = chat(server, parts, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens


def test_logprobs_spell_the_answer(server):
    [choice] = chat(server, max_completion_tokens=2, logprobs=True, top_logprobs=2).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(0 >= entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob for entry in entries)


def test_completions_stops_seeds_and_penalties(server):
    def complete(prompt, **options):
        return server.openai.completions.create(model=GRANITE, prompt=prompt, **options).choices[0].text

    assert complete("1, 2, 3, 4, 5,", stop="7, 8", **GREEDY) == " 6, "
    stories = [complete("Once", max_tokens=6, temperature=1.5, top_p=0.95, seed=seed) for seed in (1, 1, 2)]
    assert stories[0] == stories[1] != stories[2]
    echo = {"prompt": "go go go go go go", "max_tokens": 8, **GREEDY}
    assert complete(**echo, presence_penalty=2, frequency_penalty=2).count("go") < complete(**echo).count("go")


def test_template_variables_reach_the_model(server):
    question = [{"role": "user", "content": "What is Ola's cat called?"}]
    variables = {"documents": [{"text": "Ola's cat is called Pepper."}]}
    done = chat(server, question, max_tokens=16, extra_body={"chat_template_kwargs": variables})
    assert "Pepper" in done.choices[0].message.content


def test_a_tool_through_chat(server):
    chunks = [chunk.choices[0] for chunk in chat(server, OSLO, USE_TOOLS, tools=CHAT_TOOLS, stream=True)]
    first, *rest = (call for chunk in chunks for call in chunk.delta.tool_calls or ())
    arguments = "".join(call.function.arguments for call in rest)
    assert (first.function.name, json.loads(arguments)["city"]) == ("get_weather", "Oslo")
    assert chunks[-1].finish_reason == "tool_calls"

    call = {"id": first.id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": first.id, "content": RESULT}]
    assert "17" in chat(server, OSLO + turns, USE_TOOLS, tools=CHAT_TOOLS, max_tokens=24).choices[0].message.content


def test_responses(server):
    asked = {"model": GRANITE, "max_output_tokens": 48, **GREEDY}
    scored = ["message.output_text.logprobs"]
    response = server.openai.responses.create(input=FRANCE, instructions=BRIEF, include=scored, **asked)
    assert "Paris" in response.output_text
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == response.output_text

    asked |= {"instructions": USE_TOOLS, "tools": RESPONSES_TOOLS}
    with server.openai.responses.stream(input=OSLO, tool_choice="required", **asked) as events:
        assert sum(event.type == "response.function_call_arguments.delta" for event in events) > 1
        [call] = events.get_final_response().output
    assert (call.name, json.loads(call.arguments)["city"]) == ("get_weather", "Oslo")


def test_messages(server):
    asked = {"model": GRANITE, "max_tokens": 48, "extra_body": GREEDY}
    message = server.anthropic.messages.create(messages=FRANCE, system=BRIEF, **asked)
    assert ("Paris" in message.content[0].text, message.stop_reason) == (True, "end_turn")

    asked |= {"system": USE_TOOLS, "tools": ANTHROPIC_TOOLS}
    with server.anthropic.messages.stream(messages=OSLO, **asked) as events:
        message = events.get_final_message()
    [call] = message.content
    assert (message.stop_reason, call.name, call.input["city"]) == ("tool_use", "get_weather", "Oslo")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in server.anthropic.messages.create(messages=OSLO + turns, **asked).content[0].text


def test_errors(server):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, [{"role": "user", "content": "word " * 2000}])
    assert caught.value.code == "context_length_exceeded"
    stranger = Client(server.url, "wrong")
    with pytest.raises(anthropic.AuthenticationError):
        stranger.anthropic.messages.create(model=GRANITE, messages=FRANCE, max_tokens=1)
    stranger.close()
    assert [model.id for model in server.openai.models.list()] == [GRANITE]
