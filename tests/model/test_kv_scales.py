"""An FP8 cache is as accurate for keys and values far outside E4M3's range as for those inside it."""

import pytest
import torch

from tests.checkpoints import edit_tensors, reference_logits, write_checkpoint
from tests.engine.helpers import prompts_of
from warpsmith.chat import load

LAYER = "model.layers.0.self_attn."
[TOKENS] = prompts_of(60)


def rescaled(larger, smaller):
    """An edit after which the model computes the same function."""

    def edit(tensors, factor):
        for name, tensor in tensors.items():
            tensor *= (
                factor if name.startswith(LAYER + larger) else 1 / factor if name.startswith(LAYER + smaller) else 1
            )

    return edit


CASES = {
    "keys": ("llama", rescaled("k_proj", "q_proj")),
    "values": ("llama", rescaled("v_proj", "o_proj")),
    "biased keys": ("qwen2_moe", rescaled("k_proj", "q_proj")),
    "normed keys": ("qwen3", rescaled("k_norm", "q_norm")),
    "latents": ("deepseek_v2", rescaled("kv_a_layernorm", "kv_b_proj")),
}


def error(folder, device):
    logits = load(folder, device=device, kv_cache="fp8", context=64, cache_tokens=64).logits(TOKENS)
    return (logits - reference_logits(folder, TOKENS)).abs().median()


def check(folder, case, factor, device, dtype):
    family, edit = CASES[case]
    usual = error(write_checkpoint(folder, family, dtype=dtype), device)
    edit_tensors(folder, lambda tensors: edit(tensors, factor))
    assert error(folder, device) < 1.1 * usual < 0.1


@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12])
@pytest.mark.parametrize("case", CASES)
def test_in_the_reference(tmp_path, case, factor):
    check(tmp_path, case, factor, "cpu", torch.float32)


@pytest.mark.parametrize(
    "case", ["keys", *(pytest.param(case, marks=pytest.mark.slow) for case in ("values", "latents"))]
)
def test_in_the_kernels(tmp_path, device, case):
    check(tmp_path, case, 2.0**12, device, torch.bfloat16)
