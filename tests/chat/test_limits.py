import functools
import sys
import tracemalloc

import pytest

from tests.chat.helpers import rendered
from tests.checkpoints import write_tokenizer
from warpsmith.chat import limits
from warpsmith.chat.model import ChatModel
from warpsmith.chat.template import ChatTemplate
from warpsmith.checkpoint.tokenizer.base import TemplateSource
from warpsmith.checkpoint.tokenizer.controls import ControlledEncoder
from warpsmith.checkpoint.tokenizer.huggingface import read_tokenizer
from warpsmith.errors import ArgumentError, WarpsmithError

HELLO = [{"role": "user", "content": "Hello"}]
AGENT = (
    "{{ tools | tojson(indent=2) }}{% for m in messages %}"
    "{{ '<|turn|>' + m.role + '\n' + m.content | trim + '<|end|>' }}{{ messages | length }}{% endfor %}"
)


def template_of(source):
    return ChatTemplate({"default": TemplateSource(source, "a test")}, {})


def render(source, messages=HELLO, **variables):
    return template_of(source).render(messages, variables)


def nested(depth, inner=1):
    return functools.reduce(lambda value, _: [value], range(depth), inner)


def repeated(statement, start="'ab'", times=99):
    return f"{{% set n = namespace(x={start}, y={start}) %}}{{% for i in range({times}) %}}{statement}{{% endfor %}}"


def session(turns, tools):
    schema = {f"field_{index}": {"type": "string", "description": "What it is."} for index in range(3)}
    messages = [{"role": ("user", "assistant")[index % 2], "content": "Some words. " * 6} for index in range(turns)]
    return messages, [{"name": f"tool_{index}", "parameters": {"properties": schema}} for index in range(tools)]


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(9999) recursive %}{% if loop.depth < 9 %}{{ loop(range(9999)) }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_that_never_ends_is_stopped(monkeypatch, source):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.05)
    with pytest.raises(ArgumentError, match=r"chat template of a test took over 0\.05 seconds"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 10**9 * [1] }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a'.center(10**9) }}",
        "{{ 'a' | center(width=1000000000) }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '%*d' % (10**9, 1) }}",
        "{{ '{:>1000000000}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**9) }}",
        "{{ ('{0}' * 9999).format('a' * 99999) }}",
        "{{ ('\n' * 9999) | indent(99999, blank=true) }}",
        "{{ ('a' * 9999).replace('a', 'b' * 99999) }}",
        "{{ ('a' * 9999) | replace('', 'b' * 99999) }}",
        "{{ ('a' * 9999).join('b' * 99999) }}",
        "{{ (['a' * 9999] * 99999) | join }}",
        "{{ ['a' * 9999] * 99999 }}",
        "{{ (['a' * 9999] * 99999) | tojson }}",
        "{{ [1] | tojson(indent=10**9) }}",
        "{{ [1] | batch(10**9, 0) | list }}",
        "{{ 'a'.encode().zfill(10**9) }}",
        repeated("{% set n.x = n.x + n.x %}"),
        repeated("{% set n.x = n.x ~ n.x %}"),
        repeated("{% set x %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = x %}"),
        repeated("{% set n.x = n.x * n.x %}", start=3),
        repeated("{% set n.x = n.x + n.x %}", start=[1]),
        repeated("{% set n.x = [n.x, n.x] %}{% set n.y = [n.y, n.y] %}") + "{{ n.x == n.y }}",
        repeated("{% set n.x = n.x + ['a' * 500000 ~ i] %}", start=[], times=9999),
        repeated("{{ 'a' * 99999 }}", times=99999),
    ],
)
def test_a_template_that_would_fill_memory_is_stopped(monkeypatch, source):
    for name, value in (("TEMPLATE_BYTES", 2**23), ("MAX_CHARACTERS", 2**20), ("MAX_VALUES", 100_000)):
        monkeypatch.setattr(limits, name, value)
    tracemalloc.start()
    try:
        with pytest.raises(WarpsmithError, match=r"too long|past its limit|may not"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_memory_that_a_template_gives_back_is_not_counted(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_BYTES", 2**21)
    assert render(repeated("{% set n.x = n.x + 'a' * 100 %}", "''", 1000) + "{{ n.x }}") == "a" * 100_000


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        (HELLO * 10_001, {}, "messages has 10001 entries, but should have at most 10000"),
        (HELLO, {"tools": [{}] * 2001}, "tools has 2001 entries"),
        (HELLO, {"tools": nested(65)}, "tools is nested over 64 deep"),
        (HELLO, {"tools": [[[1] * 1000] * 1000]}, "tools has over 500000 values"),
        (HELLO, {"extra": nested(9999)}, "chat_template_kwargs is nested"),
        ([{"role": "assistant", "tool_calls": nested(9999)}], {}, "messages is nested"),
    ],
    ids=["messages", "tools", "depth", "values", "variables", "arguments"],
)
def test_a_conversation_past_a_limit_is_not_rendered(messages, variables, message):
    with pytest.raises(ArgumentError, match=message):
        render("{{ raise_exception('rendered') }}", messages, **variables)


@pytest.mark.parametrize(("context", "most"), [(256, 0), (50_000, 2**16)])
def test_a_text_that_cannot_fit_is_not_tokenized_whole(tmp_path, monkeypatch, context, most):
    tokenizer, encode, lengths = read_tokenizer(write_tokenizer(tmp_path)), ControlledEncoder.encode, []
    monkeypatch.setattr(
        ControlledEncoder, "encode", lambda self, *given: lengths.append(len(given[0])) or encode(self, *given)
    )
    with pytest.raises(ArgumentError, match=f"prompt is too long.* the context holds {context}"):
        ChatModel(tokenizer, None, context).prepare_messages([{"role": "user", "content": "<|end|>" * 150_000}], {})
    assert sum(lengths) == most


def test_far_more_text_than_the_context_holds_is_not_rendered():
    template, messages = template_of("rendered"), [{"role": "user", "content": "a" * 3_000_000}]
    assert template.render(messages, {}, 2**19) == "rendered"
    with pytest.raises(ArgumentError, match="prompt is too long"):
        template.render(messages, {}, 2**18)


def test_a_long_text_that_just_fits_is_taken(tmp_path):
    tokenizer, text = read_tokenizer(write_tokenizer(tmp_path)), "<|end|>a" * 20_000
    assert len(tokenizer.encode(text, context=40_001)) == 40_000  # which leaves room for one token


def test_a_long_session_with_many_tools_passes(tmp_path):
    tokenizer, (messages, tools) = read_tokenizer(write_tokenizer(tmp_path, chat_template=AGENT)), session(2000, 200)
    assert len(tokenizer.encode_rendered(rendered(tokenizer, messages, 2**18, tools=tools), 2**18)) > 200_000


def test_ten_times_the_conversation_is_ten_times_the_work():
    template = template_of(AGENT)

    def calls(scale):
        (messages, tools), events = session(20 * scale, 5 * scale), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            template.render(messages, {"tools": tools})
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)  # which compiles it
    assert calls(10) < 11 * calls(1)


def test_a_template_that_insists_on_a_user_gets_an_empty_one():
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    insists = "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No user') }}{% endif %}"
    messages = [{"role": "system", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert render(turns, messages) == "system:a;assistant:b;"
    assert render(insists + turns, messages) == "system:a;user:;assistant:b;"
