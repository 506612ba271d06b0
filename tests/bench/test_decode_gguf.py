import gguf
import numpy as np
import pytest
import torch

from warpsmith.bench import decode

CPU = torch.device("cpu")
HIDDEN, INNER, EXPERTS, TOP_K, VOCABULARY = 64, 32, 4, 2, 128


def write_model(path):
    """One layer whose values are in another format than its queries and keys. Returns each tensor's bytes."""
    writer, rng, sizes = gguf.GGUFWriter(path, "qwen3moe"), np.random.default_rng(0), {}
    settings = {"block_count": 1, "context_length": 64, "embedding_length": HIDDEN, "vocab_size": VOCABULARY}
    settings |= {"feed_forward_length": INNER, "expert_feed_forward_length": INNER, "expert_count": EXPERTS}
    settings |= {"expert_used_count": TOP_K, "head_count": 1, "head_count_kv": 1, "tokenizer_model": "none"}
    settings |= {"key_length": HIDDEN, "value_length": HIDDEN, "rope_freq_base": 1e6, "layer_norm_rms_eps": 1e-6}
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    norms = ["output_norm", *(f"blk.0.{name}_norm" for name in ("attn", "ffn", "attn_q", "attn_k"))]
    for names, format, shape in [
        (norms, "F32", (HIDDEN,)),
        (["token_embd", "output"], "Q8_0", (VOCABULARY, HIDDEN)),
        (["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_output"], "Q4_0", (HIDDEN, HIDDEN)),
        (["blk.0.attn_v"], "Q5_1", (HIDDEN, HIDDEN)),
        (["blk.0.ffn_gate_inp"], "Q8_0", (EXPERTS, HIDDEN)),
        (["blk.0.ffn_gate_exps", "blk.0.ffn_up_exps"], "Q4_0", (EXPERTS, INNER, HIDDEN)),
        (["blk.0.ffn_down_exps"], "Q8_0", (EXPERTS, HIDDEN, INNER)),
    ]:
        for name in names:
            kind = gguf.GGMLQuantizationType[format]
            data = gguf.quantize(0.1 * rng.standard_normal(shape, np.float32), kind)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
            sizes[name] = data.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sizes


def test_the_limit_of_a_gguf_file_is_from_its_own_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "LONG", 18)
    monkeypatch.setattr(decode, "SHORT", 2)
    sizes = write_model(tmp_path / "tiny.gguf")
    report = decode.run(str(tmp_path / "tiny.gguf"), [1], 5, {"peer": None}, CPU)

    weights = sizes.pop("token_embd") / VOCABULARY
    weights += sum(size * (TOP_K / EXPERTS if name.endswith("_exps") else 1) for name, size in sizes.items())
    cache = (5 + (2 + 18 - 1) / 2) * 2 * HIDDEN * 2
    assert report.rows[0].limit == pytest.approx(report.machine.bytes_a_second / (weights + cache))
    assert "with Q8_0 weights" in report.subject
    assert report.notes[0].startswith("Left out: peer.")
