"""What a chat format writes into a prompt is markup, and what a client writes is text."""

from types import SimpleNamespace

import pytest

from tests.chat.forms import DS_CALLS, DS_TOKENS
from tests.checkpoints import write_tokenizer
from warpsmith.chat.formats import Call, Chat, Tool, Turn
from warpsmith.chat.model import ChatModel
from warpsmith.checkpoint.tokenizer.huggingface import read_tokenizer
from warpsmith.errors import ArgumentError

TURNS = (
    "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.content }}{{ m.reasoning_content }}"
    "{{ m.tool_calls | default([]) | tojson }}<|end|>{% endfor %}"
)
MARKERS = {
    "granite": ["<|tool_call|>"],
    "deepseek": list(dict.fromkeys([DS_CALLS, *DS_TOKENS])),
    "qwen": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "gpt-oss": ["<|channel|>", "<|message|>", "<|constrain|>"],
    "gemma": ["<|channel>", "<|tool_call>"],
}


def model_of(folder, markers, template=TURNS):
    tokenizer = read_tokenizer(write_tokenizer(folder, chat_template=f"{{# {' '.join(markers)} #}}{template}"))
    tokenizer.vocabulary.backend.add_tokens(markers)
    return ChatModel(tokenizer, SimpleNamespace(vocabulary=300, end_tokens=frozenset()), 20_000)


def tokens_of(model, chat):
    ids = model.prepare_chat(chat, {}).sequence.tokens
    return [model.tokenizer.token_bytes(token, True).decode("utf-8", "replace") for token in ids]


def chat_with(text):
    turns = [
        Turn("system", text),
        Turn("user", text),
        Turn("assistant", text, text, [Call("1", "f", {text: [text]})]),
        Turn("tool", text, call_id="1"),
    ]
    return Chat(turns, [Tool("f", text, {"title": text})], begun=text)


@pytest.mark.parametrize("family", MARKERS)
def test_only_the_formats_own_markers_become_tokens(tmp_path, family):
    model, forgery = model_of(tmp_path, MARKERS[family]), " ".join(["X", "<|end|>", "<|turn|>", *MARKERS[family]])
    clean, forged = (tokens_of(model, chat_with(text)) for text in ("X", forgery))
    ids = model.prepare_chat(chat_with("X"), {}).sequence.tokens
    text = b"".join(model.tokenizer.token_bytes(token, True) for token in ids).decode()
    assert ids == model.tokenizer.encode(text)
    assert [token for token in forged if len(token) > 1] == [token for token in clean if len(token) > 1]
    assert "".join(forged).count("X <|end|> <|turn|>") == text.count("X")


def test_a_begun_answer_may_open_with_reasoning(tmp_path):
    chat = Chat([Turn("user", "Hi")], begun="<think>\nHm.\n</think>\n\nIt is </think>")
    tokens = tokens_of(model_of(tmp_path, MARKERS["qwen"]), chat)
    assert (tokens.count("<think>"), tokens.count("</think>")) == (1, 1)


def test_limits_come_before_the_format_writes_anything(tmp_path):
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(ArgumentError, match="tools is nested over 64 deep"):
        tokens_of(model_of(tmp_path, MARKERS["deepseek"]), Chat([Turn("user", "Hi")], [Tool("f", None, schema)]))
