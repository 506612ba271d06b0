"""Where accepted drafts are reported. The model drafts for itself, so all of them are."""

import re

import torch

import warpsmith as ws
from tests.server.helpers import HELLO, serving
from warpsmith.bench import decode
from warpsmith.engine.speculate.options import Speculation


def test_a_stream_has_every_token_and_usage_and_metrics_count_the_drafts(folder):
    options = {
        "model": "any",
        "messages": HELLO,
        "max_tokens": 13,
        "temperature": 0,
        "extra_body": {"ignore_eos": True},
    }
    expected = ws.load(folder, device="cpu", speculate="off").chat(HELLO, max_tokens=13, ignore_eos=True)
    with serving(ws.load(folder, device="cpu", draft_model=folder, drafts=3)) as server:
        chunks = list(
            server.openai.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected.text
        details = chunks[-1].usage.completion_tokens_details
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (9, 0)
        server.wait_until_idle()
        assert [server.metric(f"{name}_tokens_total") for name in ("drafted", "accepted")] == [9, 9]


def test_the_benchmark_gives_the_time_of_a_round(folder, monkeypatch):
    monkeypatch.setattr(decode, "LONG", 17)
    monkeypatch.setattr(decode, "SHORT", 1)
    report = decode.run(str(folder), [2], 4, {}, torch.device("cpu"), speculation=Speculation("model", 3, folder))
    assert re.fullmatch(r"Batch 2: 24 of 24 drafts accepted, in 4 steps of \S+ ms\.", *report.notes)
