"""Several choices, echo, formats, the tokenizer's routes, CORS, the log, and the flags of `serve`."""

import json
import logging
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import tokenizers

from tests.chat.helpers import scripted
from tests.checkpoints import reference_logits
from tests.server.helpers import BODIES, HELLO, command, serving, wait_for
from warpsmith.chat import grammar
from warpsmith.cli import main
from warpsmith.server.protocols.reply import json_parts, to_json

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES


class Verdict(pydantic.BaseModel):
    guilty: bool


def complete(server, prompt, **options):
    response = server.http.post(COMPLETIONS, json={"prompt": prompt, "temperature": 0, "max_tokens": 5} | options)
    assert response.status_code == 200, response.text
    if not options.get("stream"):
        return response.json()
    *lines, last = response.text.split("\n\n")[:-1]
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_each_prompt_gets_n_choices_in_order_whole_and_streamed(server):
    asked = {"temperature": 1, "seed": 5, "n": 2, "ignore_eos": True, "stop": "e"}
    whole = complete(server, ["One", "Three"], **asked)
    alone = [complete(server, text, **asked | {"n": 1, "seed": seed}) for text in ("One", "Three") for seed in (5, 6)]
    texts = [reply["choices"][0]["text"] for reply in alone]
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(texts))
    assert len(set(texts)) == 4
    assert whole["usage"]["prompt_tokens"] == len("OneThree")
    assert whole["usage"]["completion_tokens"] == sum(reply["usage"]["completion_tokens"] for reply in alone)

    *chunks, last = complete(server, ["One", "Three"], stream=True, stream_options={"include_usage": True}, **asked)
    parts = [[chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index] for index in range(4)]
    assert ["".join(part["text"] for part in each) for each in parts] == texts
    assert all(each[-1]["finish_reason"] for each in parts)
    assert (last["usage"], len({chunk["id"] for chunk in chunks})) == (whole["usage"], 1)
    server.wait_until_idle()


def test_chat_has_n_choices(server):
    done = server.chat(n=3, seed=1, max_tokens=6, extra_body={"min_tokens": 6})
    assert [choice.index for choice in done.choices] == [0, 1, 2]
    assert (len({choice.message.content for choice in done.choices}), done.usage.completion_tokens) == (3, 18)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(server, folder, max_tokens):
    """The end token that comes at once has a score too, since lm-eval drops the last score unread."""
    prompts = [server.tokenizer.encode(text) for text in ("<|start|>Tromsø lies north", "A")]
    asked = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    asked["logit_bias"] = dict.fromkeys(server.engine.core.spec.end_tokens, 100)
    choices = complete(server, prompts, **asked)["choices"]
    assert [choice["text"] for choice in choices] == ["<|start|>Tromsø lies north", "A"]
    for prompt, choice in zip(prompts, choices, strict=True):
        right, found = reference_logits(folder, prompt).log_softmax(1), choice["logprobs"]
        assert {len(each) for each in found.values()} == {len(prompt) + max_tokens}
        assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
        scored = slice(1, len(prompt))
        assert found["token_logprobs"][scored] == pytest.approx(
            right[range(len(prompt) - 1), prompt[1:]].tolist(), abs=2e-3
        )
        assert [max(top.values()) for top in found["top_logprobs"][scored]] == pytest.approx(
            right.amax(1)[:-1].tolist(), abs=2e-3
        )
    streamed = [chunk["choices"][0] for chunk in complete(server, prompts[0], stream=True, **asked)]
    assert [token for part in streamed for token in part["logprobs"]["tokens"]] == choices[0]["logprobs"]["tokens"]


def test_echo_without_scores_puts_the_prompt_first(server):
    plain, echoed = (complete(server, "Hello", echo=echo)["choices"][0] for echo in (False, True))
    assert (echoed["text"], echoed["logprobs"]) == ("Hello" + plain["text"], None)


def test_each_clients_parse_gets_its_type_from_a_random_model(server):
    asked = {
        "model": "any",
        "extra_body": {"temperature": 0, "logit_bias": dict.fromkeys(server.tokenizer.encode(" \t\n"), -100)},
    }
    parsed = [
        server.openai.chat.completions.parse(messages=HELLO, response_format=Verdict, **asked)
        .choices[0]
        .message.parsed,
        server.openai.responses.parse(input=HELLO, text_format=Verdict, **asked).output_parsed,
        server.anthropic.messages.parse(messages=HELLO, max_tokens=99, output_format=Verdict, **asked).parsed_output,
    ]
    assert [type(each) for each in parsed] == [Verdict] * 3


@pytest.mark.parametrize("route", BODIES)
def test_every_api_takes_a_regex(server, route):
    response = server.http.post(route, json=BODIES[route] | {"structured_outputs": {"regex": r"\d-[xy]"}})
    assert re.search(r'"(text|content)":"[0-9]-[xy]"', response.text)


def test_json_mode_gives_an_object(server):
    closing = dict.fromkeys(server.tokenizer.encode("}"), 100)
    asked = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    assert (
        complete(server, "Hello", **asked)["choices"][0]["text"]
        == server.chat(**asked).choices[0].message.content
        == "{}"
    )


def test_slow_grammars_delay_no_other_request(server, monkeypatch):
    compiling, go_on, matcher = threading.Semaphore(0), threading.Event(), grammar.LLMatcher

    def slow(*arguments, **options):
        compiling.release()
        assert go_on.wait(60)
        return matcher(*arguments, **options)

    monkeypatch.setattr(grammar, "LLMatcher", slow)
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(complete, server, "A", structured_outputs={"regex": f"slow{index}"}) for index in range(4)]
        assert compiling.acquire(timeout=60)
        assert compiling.acquire(timeout=60)
        assert complete(server, "A")["choices"]
        go_on.set()
    assert [future.result()["choices"][0]["text"] for future in held] == [f"slow{index}" for index in range(4)]


def test_few_of_a_requests_grammars_run_at_once(server, monkeypatch):
    core, counts = server.engine.core, []
    step = core.step
    monkeypatch.setattr(core, "step", lambda: counts.append(core.stats().running + core.stats().waiting) or step())
    choices = complete(server, ["A", "B"], n=20, structured_outputs={"regex": "ok"})["choices"]
    assert ([choice["text"] for choice in choices], max(counts)) == (["ok"] * 40, 16)
    server.wait_until_idle()


def test_what_a_body_multiplies_is_limited(server, monkeypatch):
    biased = {"prompt": ["A"] * 4, "n": 128, "logit_bias": dict.fromkeys(range(513), 1)}
    assert "times the number of choices" in server.http.post(COMPLETIONS, json=biased).json()["error"]["message"]
    monkeypatch.setattr("warpsmith.server.protocols.tokens.MAX_CHARACTERS", 20)
    start = server.tokenizer.encode("<|start|>")
    assert [server.http.post("/detokenize", json={"tokens": start * n}).status_code for n in (2, 3)] == [200, 400]


def test_many_log_probabilities_are_written_in_short_parts():
    scores = [{"token": "é", "top_logprobs": [{"bytes": [1]}]}] * 3000
    reply = {"choices": [{"logprobs": {"content": scores}}] * 2, "output": [{"content": [{"logprobs": scores}]}]}
    parts = list(json_parts(reply := reply | {"none": [], "empty": {}}))
    assert "".join(parts) == to_json(reply)
    assert max(map(len, parts)) < len(to_json(scores)) / 10


def test_the_fields_of_other_servers_mean_what_they_do_there(server):
    ours = complete(server, "abababab", repetition_penalty=3.0, max_tokens=20)
    theirs = complete(server, "abababab", repeat_penalty=3.0, max_tokens=20, cache_prompt=True, stop="", typical_p=1)
    assert theirs["choices"] == ours["choices"] != complete(server, "abababab", max_tokens=20)["choices"]
    endless = {"max_tokens": -1, "ignore_eos": True}
    assert complete(server, "a" * 490, **endless)["usage"]["total_tokens"] == 512
    assert server.chat([{"role": "user", "content": "a" * 470}], extra_body=endless).usage.total_tokens == 512
    assert (
        complete(server, "a", logit_bias={"9": 100}, stop_token_ids=[9], min_tokens=2)["usage"]["completion_tokens"]
        == 3
    )
    assert server.openai.models.retrieve("some/name").id == server.anthropic.models.retrieve("any").id == "tiny"


def test_fill_in_the_middle_ends_where_another_file_begins(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    backend.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|own|>"])
    backend.save(str(copy / "tokenizer.json"))
    with serving(scripted(copy, "x<|own|>y<|file_sep|>z")) as server:
        [choice] = complete(server, "a = ", suffix="\nb", max_tokens=9)["choices"]
        assert server.engine.core.prompts == ["<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"]
        assert (choice["text"], choice["finish_reason"]) == ("xy", "stop")
        assert complete(server, "a", stop="<|own|>")["choices"][0]["text"] == "x"


def test_the_tokenizers_routes_agree_with_the_answers(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    tokens = post("/tokenize", prompt="<|start|>é", add_special_tokens=False)["tokens"]
    assert tokens == post("/tokenize", content="<|start|>é")["tokens"] == server.tokenizer.encode("<|start|>é")
    assert post("/detokenize", tokens=tokens)["prompt"] == "<|start|>é"
    assert "tokens[0]" in post("/detokenize", tokens=[-1])["error"]["message"]
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    counts = {
        server.chat(max_tokens=1).usage.prompt_tokens,
        post("/tokenize", messages=HELLO)["count"],
        server.anthropic.messages.count_tokens(model="any", messages=HELLO).input_tokens,
        server.openai.responses.input_tokens.count(model="any", input=HELLO).input_tokens,
    }
    assert len(counts) == 1
    long = [{"role": "user", "content": "a" * 3000}]
    assert server.anthropic.messages.count_tokens(model="any", messages=long).input_tokens > 3000


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [("http://localhost:3000", True), ("http://[::1]", True), ("http://localhost.example", False), ("null", False)],
)
def test_cors_is_for_pages_on_this_machine(server, origin, allowed):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,content-type"}
    preflight = server.http.options(CHAT, headers={"origin": origin, **asking})
    replies = [server.http.post(CHAT, json=body, headers={"origin": origin}) for body in (BODIES[CHAT], {})]
    for response in preflight, *replies:
        assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)
    assert preflight.is_success == allowed


@pytest.mark.parametrize(("host", "status"), [("192.168.1.5:8000", 200), ("rebound.example:8000", 403)])
def test_our_own_page_may_be_opened_by_an_address(server, host, status):
    assert server.http.get("/v1/models", headers={"host": host, "origin": f"http://{host}"}).status_code == status


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server, caplog):
    secret = [{"role": "user", "content": "SECRET"}]
    asked = [
        (
            CHAT,
            {"messages": secret, "max_tokens": 2, "ignore_eos": True},
            r"200 .* \d+ prompt tokens \(0 cached\), 2 generated, length",
        ),
        (CHAT, {"messages": "SECRET"}, "400 .*messages is .*should be a list"),
        (CHAT, {"messages": [{"role": "SECRET", "content": ""}]}, r"400 .*messages\[0\].role"),
        (CHAT, {"messages": secret, "logit_bias": {"SECRET": 1}}, "400 .*logit_bias has the key"),
        (CHAT, {"messages": secret, "structured_outputs": {"regex": "SECRET("}}, "400 .*the regex cannot be enforced"),
        (CHAT, {"messages": secret * 100}, "400 .*prompt is too long"),
        (CHAT, {"messages": secret, "line\nbreak": 1}, r"400 .*line\\nbreak .* does not support"),
        ("/v1/nothing?key=SECRET", {}, "404 .*is not a route"),
    ]
    with caplog.at_level(logging.INFO, "warpsmith.server"):
        server.http.get("/health")
        for count, (route, body, line) in enumerate(asked, 1):
            server.http.post(route, json=body)
            wait_for(lambda count=count: len(caplog.messages) == count)
            assert re.match(f"POST {route.partition('?')[0]} {line}", caplog.messages[-1]), caplog.messages[-1]
    assert "SECRET" not in caplog.text


@pytest.mark.slow
def test_serve_takes_defaults_and_a_template(folder, tmp_path):
    (template := tmp_path / "own.jinja").write_bytes("{{ mood }}:\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    flags = ["--chat-template", template, "--chat-template-kwargs", '{"mood": "calm"}', "--temperature", "0"]
    with command(folder, *map(str, flags), "--max-tokens", "7", "--context", "64") as server:
        said = server.chat(extra_body={"ignore_eos": True}).choices[0].message.content
        assert said == complete(server, "calm:\nHello", max_tokens=7, ignore_eos=True)["choices"][0]["text"]
        own = server.chat(max_tokens=9, extra_body={"chat_template_kwargs": {"mood": ""}, "ignore_eos": True}).usage
        assert (own.prompt_tokens, own.completion_tokens) == (len(":\nHello"), 9)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--chat-template", "missing.jinja"], "missing.jinja"),
        (["--chat-template", "broken.jinja"], "broken.jinja is not valid Jinja"),
        (["--chat-template-kwargs", "[1]"], "--chat-template-kwargs"),
        (["--chat-template-kwargs", '{"tools": 1}'], "sets itself"),
        (["--top-p", "95"], "top_p"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys, flags, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jinja").write_text("{% if %}")
    assert main(["serve", "./no-model", *flags]) == 2
    assert named in capsys.readouterr().err
