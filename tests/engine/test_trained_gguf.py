import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download

from tests import llama_cpp
from tests.chat.helpers import chat_ids
from tests.checkpoint.gguf.test_vocabulary import awkward
from tests.ggufs import Model, convert, tokenizer_metadata
from warpsmith.chat import load
from warpsmith.checkpoint import open_checkpoint
from warpsmith.checkpoint.gguf.header import read_file
from warpsmith.checkpoint.tokenizer.gguf import read_tokenizer

pytestmark = pytest.mark.trained

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
PROSE = " ".join(topics["execmodel"].split())


def download(model, *more):
    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", *more]))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """As llama-quantize makes it. Few of its rows divide into blocks of 256, so it mixes several types."""
    llama_cpp.program("llama-quantize")
    folder, model = tmp_path_factory.mktemp("smol"), convert(download(SMOL, "model.safetensors"))
    model.metadata["tokenizer.ggml.pre"] = "smollm"
    llama_cpp.run("llama-quantize", model.write(folder / "f32.gguf"), folder / "smol.gguf", "Q5_K_M")
    return folder / "smol.gguf"


@pytest.mark.parametrize(("model", "pre"), [(SMOL, "smollm"), (GRANITE, "refact")])
def test_a_real_vocabulary_gives_llama_cpps_ids(model, pre, tmp_path):
    metadata = tokenizer_metadata(download(model), 49155) | {"tokenizer.ggml.pre": pre}
    path = Model("llama", metadata, {}).write(tmp_path / "vocabulary.gguf")
    text = topics["execmodel"] + "<|endoftext|><|end_of_role|>\x04\x06" + awkward(0, 5000)
    assert read_tokenizer(read_file(path).metadata).encode(text) == llama_cpp.tokenize(path, text)


def test_the_answer_is_llama_cpps(smol):
    done = load(smol, context=512).chat(QUESTION)
    prompt = chat_ids(open_checkpoint(smol).tokenizer, QUESTION)
    with llama_cpp.server(smol) as post:
        theirs = post("v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=32)
    assert theirs["usage"]["prompt_tokens"] == len(prompt)
    assert (done.text, done.finish_reason) == (theirs["choices"][0]["message"]["content"], "stop")
    assert "Paris" in done.text


def test_perplexity_is_within_a_hundredth_of_llama_cpps(smol, tmp_path):
    """llama-perplexity scores the second half of each chunk."""
    context, chunks, engine = 256, 2, load(smol, context=256)
    (tmp_path / "text").write_text(PROSE)
    output = llama_cpp.run(
        "llama-perplexity", "-m", smol, "-f", tmp_path / "text", "-c", context, "-b", context, "--chunks", chunks
    )
    losses = []
    for ids in torch.tensor(open_checkpoint(smol).tokenizer.encode(PROSE)).split(context)[:chunks]:
        logits = engine.logits(ids.tolist())[context // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[context // 2 + 1 :]).item())
    theirs = float(re.search(rf"\[{chunks}\]([\d.]+)", output.decode())[1])
    assert math.exp(sum(losses) / chunks) == pytest.approx(theirs, rel=0.01)
