"""Quantised safetensors checkpoints, and quantising while loading."""

import shutil

import pytest
import torch

import warpsmith as ws
from tests.checkpoint.test_weights import read_all
from tests.checkpoints import edit_json, edit_tensors, reference_logits, write_checkpoint
from tests.formats.blocks import E2M1
from tests.ggufs import convert
from tests.loading import load_in, planned
from tests.model.test_decoder import random_tokens, run
from tests.model.test_gguf import in_fp32
from tests.ops.compare import row_errors
from warpsmith.checkpoint import WeightName, codecs
from warpsmith.cli import main
from warpsmith.errors import ArgumentError, FileError
from warpsmith.formats import plain

# An inner width that is no multiple of FP8's tiles. Every expert is chosen, so rounding cannot change the routing.
SIZES = {"hidden_size": 256, "moe_intermediate_size": 160, "num_experts": 2}
CONFIGS = {"FP8_BLOCK": {"quant_method": "fp8", "weight_block_size": [128, 128]}, "MXFP4": {"quant_method": "mxfp4"}}
KEY = "model.layers.0.self_attn.k_proj.weight"
UNCONVERTED = "model.layers.1.self_attn.q_proj.weight"


def as_fp8(name, weight):
    """The tensors that replace a weight, and the values that they stand for."""
    height, width = weight.shape[-2:]
    scales = (1 + torch.rand(*weight.shape[:-2], -(-height // 128), -(-width // 128))) / 256
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :height, :width]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def as_mxfp4(name, weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = ((blocks / 2**exponents)[..., None] - E2M1).abs().argmin(-1)
    parts = {"blocks": codes[..., ::2] | codes[..., 1::2] << 4, "scales": exponents[..., 0] + 127}
    return {f"{name}_{key}": part.to(torch.uint8) for key, part in parts.items()}, (E2M1[codes] * 2**exponents).flatten(
        -2
    )


def write_quantized(root, format, fused=False):
    """A quantised checkpoint, and one of the same values in FP32."""
    torch.manual_seed(0)
    packed, values = write_checkpoint(root / "packed", fused=fused, **SIZES), {}
    exact = shutil.copytree(packed, root / "exact")

    def convert_projections(tensors):
        for name in [name for name in tensors if "_proj" in name and name != UNCONVERTED]:
            parts, values[name] = (as_mxfp4 if format == "MXFP4" else as_fp8)(name, tensors.pop(name))
            tensors |= parts

    edit_tensors(packed, convert_projections)
    edit_tensors(exact, lambda tensors: tensors.update(values))
    edit_json(packed / "config.json", quantization_config=CONFIGS[format])
    return packed, exact


def matrices(decoder):
    yield from (decoder.embedding, decoder.head)
    for layer in decoder.layers:
        mixer = layer.mixer.body
        yield from mixer.qkv if isinstance(mixer.qkv, tuple) else [mixer.qkv]
        yield from (mixer.output, *layer.ffn.body.routed.experts[:3])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), **SIZES)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("format", CONFIGS)
def test_quantised_tensors_have_their_values_packed_or_expanded(tmp_path, monkeypatch, format, fused):
    packed, exact = write_quantized(tmp_path, format, fused)
    monkeypatch.setattr(codecs, "PIECE_VALUES", 1000)
    torch.testing.assert_close(read_all(packed), read_all(exact), rtol=0, atol=0)

    decoder, tokens = load_in(torch.float32, planned(packed)), random_tokens(9)
    formats = [getattr(weight, "format", None) for weight in matrices(decoder)]
    assert formats == [None, None, *[format] * 5, None, *[format] * 5]
    torch.testing.assert_close(run(decoder, tokens, 7), reference_logits(exact, tokens), rtol=0, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("format", CONFIGS)
def test_a_quantised_checkpoint_runs_through_the_kernels(tmp_path, device, format):
    (packed, exact), tokens = write_quantized(tmp_path, format), random_tokens(7)
    actual = run(load_in(torch.bfloat16, planned(packed), device), tokens, prefill=5)
    assert row_errors(actual, reference_logits(exact, tokens)).max() < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    ("format", "edit", "message"),
    [
        ("FP8_BLOCK", lambda t: t.pop(f"{KEY}_scale_inv"), f"its scales, {KEY}_scale_inv, are missing"),
        (
            "FP8_BLOCK",
            lambda t: t.update({f"{KEY}_scale_inv": torch.ones(3)}),
            r"_scale_inv is .* should be .*\[1, 2\]",
        ),
        ("FP8_BLOCK", lambda t: t.update({KEY: t[KEY].float()}), f"holds {KEY}_scale_inv, for which"),
        ("MXFP4", lambda t: t.pop(f"{KEY}_scales"), f"its scales, {KEY}_scales, are missing"),
        ("MXFP4", lambda t: t.update({f"{KEY}_blocks": t[f"{KEY}_blocks"].flatten(1)}), "K/32, 16"),
        ("MXFP4", lambda t: t.update({KEY: torch.ones(128, 256)}), f"holds both {KEY} and"),
    ],
)
def test_wrong_scales_are_named(tmp_path, format, edit, message):
    packed, _ = write_quantized(tmp_path, format)
    edit_tensors(packed, edit)
    with pytest.raises(FileError, match=message):
        planned(packed)


def test_fp8_with_other_scales_is_refused_by_its_config(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]})
    with pytest.raises(FileError, match=r"quantization_config\.weight_block_size is \[64, 64\]"):
        planned(tmp_path)


@pytest.mark.parametrize("format", ["Q8_0", "IQ4_XS", "MXFP4", "FP8_BLOCK"])
def test_quantising_in_pieces_equals_quantising_each_weight(folder, monkeypatch, caplog, format):
    originals = read_all(folder)
    monkeypatch.setattr(codecs, "PIECE_VALUES", 1000)
    plan = planned(folder, format)
    packed, expanded = (load_in(torch.float32, plan, expanded=it) for it in (False, True))
    for ours, theirs in zip(matrices(packed), matrices(expanded), strict=True):
        assert torch.equal(ours.dequantize(), theirs)

    moe, fallback = packed.layers[1].ffn.body.routed, "Q8_0" if format == "IQ4_XS" else format
    for weight, name, wanted in [
        (packed.head, WeightName("head"), format),
        (moe.experts.up, WeightName("moe.up", 1), format),
        (moe.experts.down, WeightName("moe.down", 1), fallback),
    ]:
        assert weight.format == wanted
        assert torch.equal(weight.dequantize(), ws.quantize(originals[name], wanted).dequantize())
    assert torch.equal(moe.router, originals[WeightName("moe.router", 1)])
    notice = "IQ4_XS needs a width that is a multiple of 256, so 2 weights of width 160 take Q8_0."
    assert caplog.messages == [notice] * (format == "IQ4_XS")


def test_a_width_that_no_format_takes_stays_plain(tmp_path, caplog):
    formats = planned(write_checkpoint(tmp_path, "llama", intermediate_size=24), "Q8_0").quant.formats
    assert WeightName("mlp.up", 0) in formats
    assert WeightName("mlp.down", 0) not in formats
    assert "2 weights of width 24 are not quantised" in caplog.text


def test_a_quantised_file_is_only_made_smaller(folder, tmp_path):
    model, _ = convert(folder).quantized({"output.weight": "Q8_0", "token_embd.weight": "MXFP4"}.get)
    decoder = load_in(torch.float32, planned(model.write(tmp_path / "model.gguf"), "IQ4_XS"))
    assert (decoder.head.format, decoder.embedding.format) == ("IQ4_XS", "MXFP4")
    assert decoder.layers[0].ffn.body.routed.router.format == "F32"
    assert row_errors(decoder.head.dequantize(), read_all(folder)[WeightName("head")]).max() < 0.1


def test_random_weights_are_quantised_too(folder):
    decoder = load_in(torch.float32, planned(folder, "Q8_0", random_weights=True))
    gate, up, down = (plain(weight, torch.float32) for weight in decoder.layers[0].ffn.body.routed.experts[:3])
    assert {weight.format for weight in matrices(decoder)} == {"Q8_0"}
    assert [gate.std().item(), down.std().item()] == pytest.approx([0.02, 0.004], rel=0.05)
    assert not torch.equal(gate, up)
    assert not torch.equal(gate[0], gate[1])


def test_load_quantises(folder):
    tokens = random_tokens(9)
    errors = row_errors(ws.load(folder, device="cpu", quantize="q8_0").logits(tokens), in_fp32(folder, tokens))
    assert 1e-3 < errors.max() < 0.05


def test_a_bad_format_is_named_before_the_model_is_looked_for(capsys):
    with pytest.raises(ArgumentError, match=r"quantize is 'Q4_K'; it should be one of .*IQ4_XS"):
        ws.load("./absent", quantize="Q4_K")
    assert main(["run", "./absent", "Hello", "--quantize", "int4"]) == 2
    assert "quantize is 'int4'" in capsys.readouterr().err


def test_a_weight_that_is_not_finite_is_named(folder, tmp_path):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors[KEY][0].fill_(torch.nan))
    with pytest.raises(FileError, match=f"cannot quantise {KEY}: weight holds NaN"):
        ws.load(damaged, device="cpu", quantize="Q8_0")


@pytest.mark.parametrize(("tied", "format"), [(True, "Q8_0"), (False, "MXFP4")])
def test_a_tied_embedding_is_kept_finer(tmp_path, tied, format):
    plan = planned(write_checkpoint(tmp_path, tie_word_embeddings=tied), "MXFP4")
    assert plan.quant.formats[WeightName("embedding")] == format
