"""Low-bit files from the real llama-quantize, against the values that it expands them to."""

import pytest
import torch

import warpsmith as ws
from tests import llama_cpp
from tests.checkpoints import write_checkpoint
from tests.ggufs import convert
from tests.model.test_decoder import random_tokens
from tests.model.test_gguf import WIDE, in_fp32
from tests.ops.compare import row_errors
from warpsmith.checkpoint.codecs import GgufBlocks
from warpsmith.checkpoint.gguf.header import read_file
from warpsmith.checkpoint.gguf.tensors import map_tensors

pytestmark = pytest.mark.slow

TYPES = {"ffn_gate_exps": "IQ3_XXS", "ffn_up_exps": "IQ3_S", "ffn_down_exps": "Q3_K", "attn_output": "IQ2_S"}
TYPES |= {"attn_q": "IQ2_XXS", "attn_k": "IQ2_XS", "attn_v": "IQ1_M"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Q2_K but for TYPES, and the same in F32. The smallest types need a measure of each column's importance."""
    folder = tmp_path_factory.mktemp("low_bit")
    source = convert(write_checkpoint(folder, **WIDE | {"num_hidden_layers": 1})).write(folder / "f32.gguf")
    text, importance, packed, expanded = (folder / name for name in ("text", "i.gguf", "packed.gguf", "expanded.gguf"))
    text.write_text("".join(map(chr, range(32, 127))) * 4)
    llama_cpp.run("llama-imatrix", "-m", source, "-f", text, "-o", importance, "-c", 64, "-t", 1, "--offline")
    types = [part for name, format in TYPES.items() for part in ("--tensor-type", f"{name}={format}")]
    llama_cpp.run("llama-quantize", "--imatrix", importance, *types, source, packed, "Q2_K", 1)
    llama_cpp.run("llama-quantize", "--allow-requantize", packed, expanded, "F32", 1)
    return packed, expanded


def test_the_readers_give_every_value_exactly(files, device):
    packed, expanded = (map_tensors(read_file(path)) for path in files)
    native = {name: one for name, one in packed.items() if isinstance(one, GgufBlocks)}
    assert {one.format for one in native.values()} >= {"Q2_K", *TYPES.values()}
    for name, one in native.items():
        assert torch.equal(ws.Quantized(one.data, one.format).to(device).dequantize().cpu(), expanded[name].data)


def test_the_engine_runs_it(files, device):
    tokens = random_tokens(9)
    engine, expected = ws.load(files[0], device=device, context=32, cache_tokens=32), in_fp32(files[1], tokens)
    assert row_errors(engine.logits(tokens), expected).max() < 2 * torch.finfo(torch.bfloat16).eps
    assert row_errors(engine.logits(tokens[:1]), expected[:1]).max() < 2 * torch.finfo(torch.bfloat16).eps
