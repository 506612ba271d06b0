"""Every API gives what the engine itself gives, on a small random model."""

import pytest
import torch

from tests.chat.helpers import chat_ids
from tests.server.helpers import BODIES, HELLO, load

# OpenAI's client has deprecated its method for /v1/completions, which editors still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder, 512)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_chat_is_the_engines_whole_or_streamed(server, engine):
    expected = engine.chat(HELLO, **GREEDY)
    whole = server.chat(**GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(chat_ids(server.tokenizer, HELLO)), 24)

    *chunks, last = server.chat(**GREEDY, stream=True, stream_options={"include_usage": True})
    assert text_of(chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_other_apis_say_the_same(server, engine):
    expected = engine.chat(HELLO, **GREEDY).text
    response = server.openai.responses.create(model="any", input="Hello", temperature=0, max_output_tokens=24)
    assert (response.output_text, response.incomplete_details.reason) == (expected, "max_output_tokens")
    message = server.anthropic.messages.create(model="any", messages=HELLO, max_tokens=24, extra_body=GREEDY)
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (expected, "max_tokens", 24)


@pytest.mark.parametrize("prompt", ["Once", ["Once"], [40, 50], [[40, 50]]])
def test_completions_take_text_or_ids(server, engine, prompt):
    [expected] = engine.generate(["Once" if "Once" in prompt else [40, 50]], max_tokens=16)
    assert server.openai.completions.create(model="any", prompt=prompt, temperature=0).choices[0].text == expected.text


@pytest.mark.parametrize(
    "options",
    [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5}, {"seed": 8}]
    + [{"temperature": 0, f"{kind}_penalty": 2} for kind in ("presence", "frequency", "repetition")],
)
def test_sampling_options_reach_the_engine(server, engine, options):
    plain = {"temperature": options.get("temperature", 1), "seed": 7, "max_tokens": 40, "ignore_eos": True}
    text = server.chat(extra_body=plain | options).choices[0].message.content
    assert text == engine.chat(HELLO, **plain | options).text != engine.chat(HELLO, **plain).text


def test_logprobs_are_the_models(server, engine):
    prompt, answer = chat_ids(server.tokenizer, HELLO), engine.chat(HELLO, **GREEDY).token_ids
    expected = torch.log_softmax(engine.logits(prompt + answer)[len(prompt) - 1 : -1], -1).topk(3).values
    asked = {**GREEDY, "logprobs": True, "top_logprobs": 3}
    whole = server.chat(**asked).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in server.chat(**asked, stream=True)]
    for entries in (whole, [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]):
        got = torch.tensor([[entry.logprob, *(top.logprob for top in entry.top_logprobs)] for entry in entries])
        torch.testing.assert_close(got, expected[:, [0, 0, 1, 2]], atol=1e-3, rtol=0)
    assert [bytes(entry.bytes) for entry in whole] == [
        server.tokenizer.vocabulary.token_bytes(id, True) for id in answer
    ]

    old = server.openai.completions.create(model="any", prompt=prompt, logprobs=0, **GREEDY).choices[0].logprobs
    assert old.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    assert len(old.tokens) == len(old.text_offset) == len(old.top_logprobs) == 24


def test_a_stop_string_ends_the_engines_work_too(server):
    asked = {"temperature": 0, "extra_body": {"ignore_eos": True}}
    text = server.chat(max_tokens=24, **asked).choices[0].message.content
    cut = server.chat(stop=text[5:8], **asked)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (text[: text.index(text[5:8])], "stop")
    assert cut.usage.completion_tokens <= 24
    server.wait_until_idle()


def test_an_answer_ends_with_the_context(server):
    done = server.openai.completions.create(
        model="any", prompt=[9] * 509, max_tokens=99, extra_body={"ignore_eos": True}
    )
    assert (done.usage.completion_tokens, done.choices[0].finish_reason) == (3, "length")


def test_an_earlier_turn_is_counted_as_cached(server):
    messages = [{"role": "user", "content": "A long question. " * 12}]
    first, second = (server.chat(messages, max_completion_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 100 < second.prompt_tokens_details.cached_tokens
    usage = server.anthropic.messages.create(model="any", messages=messages, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 100
    assert usage.input_tokens + usage.cache_read_input_tokens == first.prompt_tokens


def test_models_health_and_metrics(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert [model.id for model in server.anthropic.models.list()] == ["tiny"]
    assert server.http.get("/health").json() == {"status": "ok"}

    def counts():
        names = ("generated_tokens_total", "time_to_first_token_seconds_count", "time_between_tokens_seconds_count")
        return torch.tensor([server.metric(name) for name in names])

    before = counts()
    server.http.post("/v1/completions", json=BODIES["/v1/completions"] | {"ignore_eos": True})
    assert (counts() - before).tolist() == [4, 1, 3]
    assert server.metric("cache_pages") > 0
