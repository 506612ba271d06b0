import pytest
import torch
import transformers

from tests.chat.helpers import chat_ids, rendered
from tests.checkpoints import reference_logits
from tests.loading import CPU, load_in
from tests.model.test_decoder import run
from warpsmith.checkpoint import open_checkpoint
from warpsmith.model import plan_load

pytestmark = [
    pytest.mark.trained,
    pytest.mark.parametrize(
        "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    ),
]

MESSAGES = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Rayleigh scattering: 450 nm scatters 5.5× more than 700 nm."},
    {"role": "user", "content": "Et à 東京? 🙂\n\n\tif (x <= 12345) return;"},
]


@pytest.mark.parametrize("options", [{}, {"tools": [{"name": "météo", "parameters": {}}]}], ids=["plain", "tools"])
def test_template_and_token_ids_equal_transformers(model, options):
    tokenizer = open_checkpoint(model).tokenizer
    reference = transformers.AutoTokenizer.from_pretrained(model)
    text = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False, **options)
    assert rendered(tokenizer, MESSAGES, **options) == text
    assert chat_ids(tokenizer, MESSAGES, **options) == reference.encode(text, add_special_tokens=False)

    content = MESSAGES[-1]["content"]
    ids, stream = tokenizer.encode(content), tokenizer.stream()
    assert ids == reference.encode(content)
    assert "".join(map(stream.push, ids)) == content


def test_logits_equal_transformers(model):
    checkpoint = open_checkpoint(model)
    tokens = chat_ids(checkpoint.tokenizer, MESSAGES[:1])
    expected = reference_logits(model, tokens)
    decoder = load_in(torch.float32, plan_load(checkpoint, CPU), context=256)
    torch.testing.assert_close(run(decoder, tokens, prefill=len(tokens) - 4), expected, rtol=0, atol=1e-3)
