"""What agents and frameworks send. `agents.py` and `frameworks.py` run the real ones."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from tests.chat.helpers import scripted
from tests.checkpoints import VOCABULARY, write_checkpoint
from tests.engine.test_recurrent import write_hybrid
from tests.server.helpers import ANTHROPIC_TOOLS, BODIES, CHAT_TOOLS, CITY, HELLO, RESPONSES_TOOLS, load, serving

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
RECORDED = [json.loads(line) for line in Path(__file__).with_name("requests.jsonl").read_text().splitlines()]
# It does what Qwen3.5's and Qwen3.8's do with late system turns, old reasoning and efforts.
TEMPLATE = """
{%- if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('effort') }}{% endif %}
{{- reasoning_effort | default('') }} {{ tools | tojson }} <tool_call><function=F><parameter=P>
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
  {{- '<|turn|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' and loop.index0 > last.user %}
    {{- '<think>\\n' + m.reasoning_content | default('') + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- m.content }}{{ m.tool_calls | default([]) | map(attribute='function') | list | tojson }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""
UNSEEN = "is attached here. You cannot see it"
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}


def with_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_template(write_checkpoint(tmp_path_factory.mktemp("agent"), max_position_embeddings=4096))


@pytest.fixture(scope="module")
def drawing(folder):
    with serving(load(folder, 4096)) as client:
        yield client


@pytest.fixture(scope="module")
def reciting(folder):
    with serving(scripted(folder, context=4096)) as client:
        yield client


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response


def recite(server, script, route, **body):
    """The reply, and the prompt that the model got."""
    server.engine.core.script = script
    return post(server, route, **body).json(), server.engine.core.prompts[-1]


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def within_the_vocabulary(value):
    return [*map(within_the_vocabulary, value)] if isinstance(value, list) else value % VOCABULARY


@pytest.mark.parametrize("sent", RECORDED, ids=lambda sent: sent["client"])
def test_a_frameworks_request_is_answered(drawing, sent):
    route, body = sent["route"], dict(sent["body"])
    for field in body.keys() & {"prompt", "tokens"}:
        body[field] = within_the_vocabulary(body[field]) if isinstance(body[field], list) else body[field]
    if route in (CHAT, RESPONSES, MESSAGES):
        limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
        body |= {limit: 2, "logit_bias": dict.fromkeys(drawing.tokenizer.encode("<", special=False), -100)}
    text = post(drawing, route, **body).text
    if "json_schema" in json.dumps(body):
        assert '":"{' in text


@pytest.mark.parametrize("stream", [False, True])
def test_codex_gets_its_custom_and_namespaced_calls_back(reciting, stream):
    script = {
        "type": "custom",
        "name": "exec",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    spaces = [
        {"type": "namespace", "name": "functions", "description": "", "tools": [script, *RESPONSES_TOOLS]},
        {"type": "namespace", "name": "sea", "description": "Tides.", "tools": RESPONSES_TOOLS},
    ]
    items = [{"type": "additional_tools", "role": "developer", "tools": spaces}, *HELLO]
    asked = {
        "model": "any",
        "tools": [{"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "high", "context": "all_turns", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
    }
    reciting.engine.core.script = xml("exec", input='text("é")') + xml("sea__get_weather", city="Oslo")
    reply = reciting.openai.responses.create(input=items, stream=stream, **asked)
    events = list(reply) if stream else []
    custom, call = (events[-1].response if stream else reply).output
    assert (custom.type, custom.namespace, custom.name, custom.input) == (
        "custom_tool_call",
        "functions",
        "exec",
        'text("é")',
    )
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("sea", "get_weather", {"city": "Oslo"})
    assert [event.delta for event in events if event.type.endswith("call_input.delta")] == [custom.input] * stream

    image = [{"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="}]
    items += [custom.to_dict(), call.to_dict(), {"type": "web_search_call", "id": "ws_1"}]
    items += [{"type": "custom_tool_call_output", "call_id": custom.call_id, "output": image}]
    items += [{"type": "additional_tools", "tools": [{"type": "function", "name": "late"}]}]
    first = reciting.engine.core.prompts[-1]
    reply, prompt = recite(reciting, xml("late"), RESPONSES, input=items, **asked)
    assert reply["output"][0]["name"] == "late"
    assert prompt.startswith(first)
    assert all(
        part in prompt for part in ("medium [", "start: /.+/", "Tides.", UNSEEN, '"sea__get_weather", "arg', '"late"')
    )
    assert "web_search" not in prompt


def test_claude_code_loads_a_deferred_tool_where_it_asked_for_it(reciting):
    tools = [*ANTHROPIC_TOOLS, {"name": "tide", "input_schema": CITY, "defer_loading": True}]
    asked = {"max_tokens": 500, "tools": tools, "safeguards": [{"type": "dangerous_tool_use"}]}
    reply, first = recite(reciting, xml("tide", city="Oslo"), MESSAGES, messages=HELLO, **asked)
    assert (reply["stop_reason"], "tide" in first) == ("end_turn", False)

    use = {"type": "tool_use", "id": "1", "name": "get_weather", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "tide"}, PNG],
    }
    messages = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    reply, prompt = recite(reciting, xml("tide", city="Oslo"), MESSAGES, messages=messages, **asked)
    assert (reply["content"][0]["name"], reply["content"][0]["input"]) == ("tide", {"city": "Oslo"})
    assert prompt.startswith(first)
    assert '{"name":"tide","parameters"' in prompt
    assert UNSEEN in prompt

    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    messages.append({"role": "system", "content": [removal]})
    assert recite(reciting, xml("tide"), MESSAGES, messages=messages, **asked)[0]["stop_reason"] == "end_turn"
    asked["tools"] = [*tools, {"type": "tool_search_tool_bm25_20251119", "name": "search"}]
    assert '"tide"' in recite(reciting, "", MESSAGES, messages=HELLO, **asked)[1]


def test_a_tool_that_comes_and_goes_is_defined_once(reciting):
    """Or a body of 1 MB could ask for gigabytes of text."""
    tools = [*ANTHROPIC_TOOLS, {"name": "tide", "description": "Ebb.", "input_schema": CITY, "defer_loading": True}]
    changes = [{"type": kind, "tool": {"name": "tide"}} for kind in ("tool_removal", "tool_addition")] * 3
    messages = [*HELLO, {"role": "user", "content": changes}]
    reply, prompt = recite(reciting, xml("tide"), MESSAGES, messages=messages, tools=tools, max_tokens=99)
    assert (prompt.count("Ebb."), reply["stop_reason"]) == (1, "tool_use")


@pytest.mark.parametrize(
    ("route", "part", "shown"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}, f"An image {UNSEEN}"),
        (CHAT, {"type": "file", "file": {"file_data": "JVBERi0="}}, f"A document {UNSEEN}"),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, f"A recording {UNSEEN}"),
        (RESPONSES, {"type": "input_file", "file_id": "file_1"}, f"A document {UNSEEN}"),
        (MESSAGES, PNG, f"An image {UNSEEN}"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}, f"A document {UNSEEN}"),
        (MESSAGES, {"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}}, "Log\nCalm."),
    ],
)
def test_what_cannot_be_seen_becomes_a_note(reciting, route, part, shown):
    body = BODIES[route] | {"input" if route == RESPONSES else "messages": [{"role": "user", "content": [part]}]}
    prompt = recite(reciting, "", route, **body)[1]
    assert shown in prompt
    assert "iVBOR" not in prompt
    assert "JVBER" not in prompt


def test_anthropics_thread_falls_back_to_the_whole_conversation(reciting):
    thread = reciting.anthropic.beta.messages.thread(model="any", max_tokens=9)
    for text in "First", "Second":
        thread.send({"role": "user", "content": text})
    assert "First" in reciting.engine.core.prompts[-1].partition("Second")[0]


@pytest.mark.parametrize(
    ("route", "fields", "kept"),
    [
        (RESPONSES, {}, False),
        (RESPONSES, {"tools": RESPONSES_TOOLS}, True),
        (RESPONSES, {"tools": RESPONSES_TOOLS, "reasoning": {"context": "current_turn"}}, False),
        (MESSAGES, {"tools": ANTHROPIC_TOOLS}, True),
        (CHAT, {"tools": CHAT_TOOLS}, False),
        (CHAT, {"chat_template_kwargs": {"preserve_thinking": True}}, True),
    ],
)
def test_old_reasoning_is_kept_for_agents_and_on_request(reciting, route, fields, kept):
    thought = {
        RESPONSES: {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Pondering."}]},
        MESSAGES: {"role": "assistant", "content": [{"type": "thinking", "thinking": "Pondering."}]},
        CHAT: {"role": "assistant", "reasoning_content": "Pondering."},
    }[route]
    body = BODIES[route] | fields | {"input" if route == RESPONSES else "messages": [*HELLO, thought, *HELLO]}
    assert ("<think>\nPondering.\n</think>" in recite(reciting, "", route, **body)[1]) == kept


def test_old_reasoning_that_spells_its_closing_tag_stays_reasoning(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>"])
    backend.save(str(copy / "tokenizer.json"))
    messages = [*HELLO, {"role": "assistant", "reasoning_content": "It has </think> in it.", "content": "No."}, *HELLO]
    with serving(scripted(copy)) as server:
        reply = post(server, "/tokenize", messages=messages, chat_template_kwargs={"preserve_thinking": True})
    tokens = reply.json()["tokens"]
    start, end = (tokens.index(backend.token_to_id(tag)) for tag in ("<think>", "</think>"))
    assert backend.decode(tokens[start + 1 : end]) == "\nIt has </think> in it.\n"


def test_tools_that_are_not_allowed_stay_in_the_prompt_and_cannot_be_called(reciting):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    reply, prompt = recite(
        reciting, xml("get_weather"), CHAT, messages=HELLO, tools=[*CHAT_TOOLS, other], tool_choice=choice
    )
    assert (reply["choices"][0]["finish_reason"], "get_weather" in prompt) == ("stop", True)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_random_model_is_held_to_a_forced_call_after_its_thinking_budget(drawing, route):
    schema = {"type": "object", "properties": {"days": {"enum": [3]}}, "required": ["days"]}
    function = {"name": "plan", "parameters": schema}
    asked = {
        CHAT: {"tools": [{"type": "function", "function": function}], "tool_choice": "required", "max_tokens": 200},
        RESPONSES: {"tools": [{"type": "function", **function}], "tool_choice": "required", "max_output_tokens": 200},
        MESSAGES: {
            "tools": [{"name": "plan", "input_schema": schema}],
            "tool_choice": {"type": "any"},
            "max_tokens": 200,
        },
    }[route]
    budget = (
        {"thinking": {"type": "enabled", "budget_tokens": 20}} if route == MESSAGES else {"thinking_token_budget": 20}
    )
    bias = dict(zip(drawing.tokenizer.encode("ho", special=False), (100, 50), strict=True))  # <th, and not <to
    bias |= dict.fromkeys(drawing.engine.core.spec.end_tokens, 100)
    text = post(drawing, route, **BODIES[route] | asked | budget, logit_bias=bias).text
    assert f'"{"h" * (20 - len("<think>"))}"' in text
    assert '"name":"plan"' in text
    assert '{"days":3}' in text.replace('\\"', '"').replace(": ", ":")


def test_a_session_keeps_its_prefix_on_a_hybrid_model(tmp_path):
    """Through a billing line that changes, late system turns, reminders, an image, and a second prompt."""
    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    asked = {"max_tokens": 1, "tools": ANTHROPIC_TOOLS, "context_management": keep, "output_config": {"effort": "high"}}
    reminder, messages, before = {"type": "text", "text": "<system-reminder>Hurry.</system-reminder>"}, list(HELLO), 0
    with serving(load(with_template(write_hybrid(tmp_path, max_position_embeddings=4096)), 4096)) as server:
        for step in range(6):
            system = [
                {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={step};", "Be brief.")
            ]
            usage = post(server, MESSAGES, system=system, messages=messages, **asked).json()["usage"]
            assert usage["cache_read_input_tokens"] > before - 48, step
            before = usage["input_tokens"] + usage["cache_read_input_tokens"]
            assert post(server, f"{MESSAGES}/count_tokens", system=system, messages=messages, **asked).json() == {
                "input_tokens": before
            }
            use = {"type": "tool_use", "id": str(step), "name": "get_weather", "input": {"city": "Oslo"}}
            result = {"type": "tool_result", "tool_use_id": str(step), "content": [PNG]}
            messages.append(
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm. " * 9 + "So."}, use]}
            )
            messages.append({"role": "user", "content": [result, *[reminder] * (step == 1)]})
            messages += {2: [{"role": "system", "content": "Two steps are left."}], 3: HELLO}.get(step, [])
