"""Each family from its files to its user, with its tags as special tokens, from a model that recites its answer."""

import json
import shutil
from typing import NamedTuple

import pytest
import tokenizers

from tests.chat.forms import DS_CALLS, DS_SEPARATOR, DS_TOKENS, QUOTE, deepseek, fenced, glm
from tests.chat.helpers import script_the_commands, scripted
from tests.checkpoints import edit_json, write_checkpoint
from tests.ggufs import convert
from tests.server.helpers import CHAT_TOOLS, HELLO, serving
from warpsmith.cli import main
from warpsmith.errors import ArgumentError


class Family(NamedTuple):
    signs: str  # in its template
    special: list[str]
    opening: str  # of the answer, in the prompt
    reasoning: str
    call: str
    answer: str = "Hé"
    end: str = "<|end|>"


CITY = '{"city": "Tromsø"}'
THINK = ["<think>", "</think>"]
FAMILIES = {
    "qwen3": Family(
        "<tool_call> </think>",
        [*THINK, "<tool_call>", "</tool_call>"],
        "",
        "<think>\nHm.\n</think>\n\n",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {CITY}}}\n</tool_call>',
    ),
    "qwen3.5": Family(
        "<tool_call> <parameter= </think>",
        [*THINK, "<tool_call>", "</tool_call>"],
        "<think>\n",
        "Hm.\n</think>\n\n",
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nTromsø\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        "<tool_call> <arg_key> </think>",
        [*THINK, "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "<think>",
        "Hm.</think>",
        glm("get_weather", city="Tromsø"),
    ),
    "gpt-oss": Family(
        "<|channel|>",
        ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"],
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{CITY}<|call|>",
        "<|channel|>final<|message|>Hé",
        "<|return|>",
    ),
    "r1": Family(
        f"{DS_CALLS} ```json",
        [*THINK, *DS_TOKENS],
        "<think>\n",
        "Hm.\n</think>\n\n",
        deepseek(fenced("get_weather", CITY)),
    ),
    "v3.1": Family(
        DS_CALLS, [*THINK, *DS_TOKENS], "<think>", "Hm.</think>", deepseek(f"get_weather{DS_SEPARATOR}{CITY}")
    ),
    "gemma4": Family(
        "<|channel>",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", QUOTE, "<|tool_response>"],
        "",
        "<|channel>thought\nHm.\n<channel|>",
        f"<|tool_call>call:get_weather{{city:{QUOTE}Tromsø{QUOTE}}}<tool_call|><|tool_response>",
    ),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), max_position_embeddings=2048, eos_token_id=None)


@pytest.fixture(scope="module", params=[(name, kind) for name in FAMILIES for kind in ("folder", "gguf")], ids="-".join)
def model(request, plain, tmp_path_factory):
    name, kind = request.param
    family, folder = FAMILIES[name], shutil.copytree(plain, tmp_path_factory.mktemp(kind) / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(family.special)
    backend.save(str(folder / "tokenizer.json"))
    template = f"{{# {family.signs} #}}{{% for message in messages %}}{{{{ message.content }}}};{{% endfor %}}"
    edit_json(folder / "tokenizer_config.json", chat_template=template + family.opening, eos_token=family.end)
    return family, folder if kind == "folder" else convert(folder).write(folder.parent / "model.gguf")


def test_the_server_returns_reasoning_and_calls_apart(model):
    family, path = model
    with serving(scripted(path)) as server:
        server.engine.core.script = family.reasoning + family.call + family.end
        [choice] = server.chat(tools=CHAT_TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "Hm.",
        None,
        "tool_calls",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Tromsø"})


def test_chat_and_stream_put_reasoning_between_think_tags(model):
    family, path = model
    script = family.reasoning + family.answer + family.end
    engine = scripted(path, script)
    text = engine.chat(HELLO, max_tokens=None).text
    assert text == "<think>\nHm.\n</think>\n\nHé"
    for limit in range(1, len(engine.tokenizer.encode(script)) + 1):
        assert "".join(engine.stream(HELLO, max_tokens=limit)) == engine.chat(HELLO, max_tokens=limit).text

    engine.chat([*HELLO, {"role": "assistant", "content": text}, *HELLO])
    kept = text if "</think>" in family.special else "Hé"  # those templates drop it themselves
    assert engine.core.prompts[-1].startswith(f"Hello;{kept};Hello;")
    for wrong in ("Hello", ["Hello"], None):
        with pytest.raises(ArgumentError, match=r"^messages"):
            engine.chat(wrong)


def test_python_gets_the_call_and_sends_its_result_back(model):
    family, path = model
    engine = scripted(path, family.reasoning + family.call + family.end)
    done = engine.chat(HELLO, tools=CHAT_TOOLS)
    [call] = done.tool_calls
    assert (call.name, call.arguments, done.finish_reason) == ("get_weather", {"city": "Tromsø"}, "tool_calls")
    assert done.text == "<think>\nHm.\n</think>\n\n"
    engine.core.script = family.reasoning + family.answer + family.end
    result = {"role": "tool", "content": "Rain", "tool_call_id": call.id}
    assert engine.chat([*HELLO, done.message, result], tools=CHAT_TOOLS).text.endswith("Hé")


def test_a_marker_in_ordinary_tokens_is_not_obeyed(model):
    family, path = model
    spelled = " ".join(family.special)
    script = family.reasoning.replace("Hm.", "\0".join(spelled)) + family.answer + "\0".join(spelled) + family.end
    engine = scripted(path, script)
    with serving(engine) as server:
        message = server.chat(tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls) == (spelled, f"Hé{spelled}", None)
    assert engine.chat(HELLO, max_tokens=None).text == f"<think>\n{spelled}\n</think>\n\nHé{spelled}"


def test_run_prints_reasoning_on_stderr(model, monkeypatch, capsys):
    family, path = model
    script_the_commands(monkeypatch, path, family.reasoning + family.answer + family.end)
    assert main(["run", str(path), "Hello", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert (out, "Hm." in err.splitlines()) == ("Hé\n", True)
