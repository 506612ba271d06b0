import functools
import itertools
from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests import llama_cpp
from tests.checkpoint.test_weights import read_all
from tests.checkpoints import FAMILIES, RELATIVES, VOCABULARY, reference_logits, write_checkpoint
from tests.ggufs import EXPRESSIBLE, convert
from tests.loading import load_in, planned
from tests.model.test_decoder import SHARPENED, YARN, random_tokens, run
from tests.model.test_memory import allocated
from tests.ops.compare import row_errors
from warpsmith.checkpoint import codecs, open_checkpoint
from warpsmith.checkpoint.families import GGUF_ARCHITECTURES
from warpsmith.cli import main
from warpsmith.engine.memory_plan import Needs
from warpsmith.formats import plain
from warpsmith.model import load_decoder, memory, quant_plan

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FULL = "full_attention"
VARIANTS = [
    *((family, EXPRESSIBLE.get(family, {})) for family in FAMILIES),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("mixtral", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ("qwen3_moe", {"rope_parameters": YARN}),
    ("deepseek_v2", {"rope_parameters": SHARPENED, "routed_scaling_factor": 3.0}),
    ("deepseek_v3", {"rope_parameters": SHARPENED | {"mscale": 1.0, "mscale_all_dim": 1.0}, "topk_group": 1}),
    (
        "gemma4_text",
        {"num_hidden_layers": 3, "layer_types": [FULL, "sliding_attention", FULL], "attention_k_eq_v": False},
    ),
    *((family, {}) for family in RELATIVES),
]
# Wide enough for blocks of 256. Every expert is chosen, so that no rounding can change the routing.
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 2}
MIXED = {
    "token_embd": "Q4_K",
    "output": "Q6_K",
    **{"blk.0.attn_q": "IQ4_XS", "blk.0.attn_k": "IQ4_XS", "blk.0.attn_v": "Q5_K", "blk.0.attn_output": "Q4_0"},
    **{"blk.0.ffn_gate_exps": "IQ4_XS", "blk.0.ffn_up_exps": "IQ4_XS", "blk.0.ffn_down_exps": "Q5_1"},
    **{"blk.1.attn_q": "Q8_0", "blk.1.attn_k": "F16", "blk.1.attn_v": "Q8_0", "blk.1.attn_output": "IQ2_XS"},
    **{"blk.1.ffn_gate_exps": "MXFP4", "blk.1.ffn_up_exps": "Q5_0", "blk.1.ffn_down_exps": "IQ4_NL"},
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return convert(write_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE))


@pytest.fixture(scope="module")
def mixed(wide, tmp_path_factory):
    """A file of many types, and one of the same values in F32."""
    folder, models = tmp_path_factory.mktemp("mixed"), wide.quantized(lambda name: MIXED.get(name[:-7]))
    return [model.write(folder / f"{name}.gguf") for name, model in zip(("mixed", "exact"), models, strict=True)]


def in_fp32(path, tokens):
    return run(load_in(torch.float32, planned(path), expanded=True), tokens, prefill=len(tokens) - 2)


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_logits_equal_those_of_the_same_weights_as_safetensors(family, config, tmp_path):
    folder, tokens = write_checkpoint(tmp_path, family, tokenizer=False, **config), random_tokens(40)
    path = convert(folder).write(tmp_path / "model.gguf")
    assert open_checkpoint(path).tokenizer is None
    torch.testing.assert_close(in_fp32(path, tokens), reference_logits(folder, tokens), rtol=0, atol=5e-5)


@pytest.mark.parametrize("family", ["deepseek_v2", "qwen3_next"])
def test_an_early_file_is_the_same_model(family, tmp_path):
    folder = write_checkpoint(tmp_path, family, tokenizer=False)
    early, late = (convert(folder, early=early) for early in (True, False))
    assert early.tensors.keys() != late.tensors.keys()
    paths = early.write(tmp_path / "early.gguf"), late.write(tmp_path / "late.gguf")
    torch.testing.assert_close(*map(read_all, paths), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_logits_equal_llama_cpps(family, config, tmp_path, monkeypatch):
    """llama.cpp rounds the ends of gpt-oss's YaRN ramp, so here we do too. Its GELU is a table of FP16."""
    tolerance = 5 * torch.finfo(torch.float16).eps if family.startswith("gemma4") else 1e-4
    monkeypatch.setitem(GGUF_ARCHITECTURES, "gpt-oss", replace(GGUF_ARCHITECTURES["gpt-oss"], derive=lambda *_: {}))
    path, tokens = convert(write_checkpoint(tmp_path, family, **config)).write(tmp_path / "m.gguf"), random_tokens(40)
    ours = in_fp32(path, tokens).log_softmax(1)
    with llama_cpp.server(path) as post:
        for count in (1, 9, 40):
            theirs = llama_cpp.log_probabilities(post, tokens[:count], VOCABULARY)
            torch.testing.assert_close(ours[count - 1], theirs, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["IQ4_XS", "Q4_K_M", "Q2_K"])
def test_what_llama_cpp_quantises_and_splits_has_the_values_that_it_expands(wide, tmp_path, recipe):
    source, packed, expanded = wide.write(tmp_path / "f32.gguf"), tmp_path / "packed.gguf", tmp_path / "expanded.gguf"
    llama_cpp.run("llama-quantize", source, packed, recipe, 1)
    llama_cpp.run("llama-quantize", "--allow-requantize", packed, expanded, "F32", 1)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 14, packed, tmp_path / "part")
    ours, theirs = (in_fp32(path, random_tokens(9)) for path in (tmp_path / "part-00001-of-00002.gguf", expanded))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-5)


def test_the_cpu_expands_every_type_exactly(mixed, monkeypatch):
    monkeypatch.setattr(codecs, "CACHED_VALUES", 1000)
    assert torch.equal(*(in_fp32(path, random_tokens(9)) for path in mixed))


def test_weights_stay_packed_and_neighbours_of_one_format_are_joined(mixed, monkeypatch):
    monkeypatch.setattr(codecs, "PIECE_VALUES", 1000)
    packed, exact = (load_in(torch.float32, planned(path)) for path in mixed)
    first, second = (layer.mixer.body for layer in packed.layers)
    assert [(part.format, part.shape[0]) for part in first.qkv] == [("IQ4_XS", 384), ("Q5_K", 128)]
    assert [getattr(part, "format", None) for part in second.qkv] == ["Q8_0", None, "Q8_0"]
    assert (packed.layers[0].ffn.body.router.format, second.output.format, packed.head.format) == (
        "F32",
        "IQ2_XS",
        "Q6_K",
    )

    values = functools.partial(plain, dtype=torch.float32)
    assert torch.equal(values(packed.embedding), exact.embedding)
    for ours, theirs in zip(packed.layers, exact.layers, strict=True):
        assert torch.equal(torch.cat([values(part) for part in ours.mixer.body.qkv]), theirs.mixer.body.qkv)
        for role in range(3):
            assert torch.equal(values(ours.ffn.body.routed.experts[role]), theirs.ffn.body.routed.experts[role])
    assert torch.equal(values(second.output), exact.layers[1].mixer.body.output)


def test_mixed_formats_run_through_the_kernels(mixed, device, launches):
    plan, tokens = planned(mixed[0], device=device), random_tokens(7)
    assert (plan.dtype, plan.quant.expanded) == (torch.bfloat16, False)
    actual = run(load_decoder(plan, device), tokens, prefill=5)
    assert {"embed", "imma_linear", "gemv_gate_up", "gemv_down"} <= set(launches)
    assert row_errors(actual, in_fp32(mixed[1], tokens)).max() < 2 * torch.finfo(torch.bfloat16).eps


def test_the_references_keep_packed_what_would_not_fit_and_count_it_so(mixed, monkeypatch, caplog):
    monkeypatch.setenv("WARPSMITH_CPU", "reference")
    checkpoint, tokens, seen = open_checkpoint(mixed[0]), random_tokens(9), {}
    expected = in_fp32(mixed[1], tokens)
    room = quant_plan.weight_bytes(checkpoint.spec, torch.bfloat16) - 1
    monkeypatch.setattr(memory, "HOST_MEMORY_SHARE", room / memory.psutil.virtual_memory().available * 0.8)
    monkeypatch.setattr(quant_plan, "_cpu_has_bf16", lambda: False)
    fit = Needs.fit
    monkeypatch.setattr(Needs, "fit", lambda needs: seen.update(weights=needs.weights) or fit(needs))
    engine = ws.load(mixed[0], device="cpu", context=16, cache_tokens=16)
    assert "stay packed" in caplog.text
    assert seen["weights"] == pytest.approx(allocated(engine.core.runner.decoder.final_norm), rel=0.02)  # the arena
    assert seen["weights"] < 1.2 * mixed[0].stat().st_size
    assert row_errors(engine.logits(tokens), expected).max() < 0.01


@pytest.mark.gpu
def test_loading_leaves_only_the_weights_on_the_gpu(mixed):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats().get("allocation.all.current", 0)
    decoder = load_in(torch.bfloat16, planned(mixed[0]), torch.device("cuda"))
    assert decoder.device.type == "cuda"
    # The arena, RoPE's table, and each attention layer's split counters.
    assert torch.cuda.memory_stats()["allocation.all.current"] - before == 2 + len(decoder.layers)


def test_run_answers_from_a_gguf_file_as_from_its_checkpoint(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, "mixtral", dtype=torch.bfloat16)
    answers = []
    for model, more in itertools.product(
        (folder, convert(folder).write(tmp_path / "m.gguf")), ([], ["--quantize=fp8"])
    ):
        assert main(["run", str(model), "Hello", "--device", "cpu", "--max-tokens", "12", *more]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[:2] == answers[2:]
    assert answers[0].strip()
