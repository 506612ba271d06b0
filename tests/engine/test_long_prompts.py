"""The engine's prefill of long prompts, by the GEMM."""

import pytest
import torch

from tests.checkpoints import reference_logits, write_checkpoint
from tests.engine.helpers import load_engine
from tests.model.test_decoder import random_tokens
from tests.ops.compare import row_errors
from tests.ops.mainloops import both_mainloops
from warpsmith import jit
from warpsmith.chat import load
from warpsmith.ops.linear.select import cublas_is_faster

pytestmark = pytest.mark.slow


@both_mainloops
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_long_prompt_is_as_close_to_fp32_as_transformers_in_bf16(tmp_path, device, launches, mainloop, family):
    folder, tokens = write_checkpoint(tmp_path, family, dtype=torch.bfloat16), random_tokens(150)
    logits, exact = (
        load(folder, device=device, context=160, cache_tokens=256).logits(tokens),
        reference_logits(folder, tokens),
    )
    theirs = reference_logits(folder, tokens, torch.bfloat16)
    # Medians, since among so many tokens some have a near tie in a router.
    assert row_errors(logits, exact).median() <= row_errors(theirs, exact).median()
    assert {"grouped_gemm_gate_up", "grouped_gemm_down"} <= set(launches)
    assert ("gemm_linear" in launches) != cublas_is_faster(jit.gpu_for(device), len(tokens))


@pytest.mark.hopper
def test_a_warm_up_compiles_for_every_length(tmp_path, device, launches):
    engine = load_engine(
        write_checkpoint(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1),
        device=device,
        context=300,
        cache_tokens=640,
        token_budget=280,
        decode_buckets=(1,),
        prefill_buckets=(),
    )
    engine.core.warm_up()
    warm = set(jit.gpu_for(device)._kernels)
    for seed, length in enumerate([33, 65, 129, 200, 257, 299]):
        engine.generate([random_tokens(length, seed)], max_tokens=1)
    assert set(jit.gpu_for(device)._kernels) == warm
    assert "grouped_gemm_down" in launches
