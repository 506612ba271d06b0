import itertools

import pytest
import torch

from tests.checkpoints import FAMILIES, VOCABULARY, edit_json, reference_logits, reference_model, write_checkpoint
from tests.emulator import EMULATOR
from tests.loading import load_in, planned
from warpsmith.errors import FileError
from warpsmith.jit.devices import standing_in
from warpsmith.model import CacheSize
from warpsmith.model.decoder import run_layers
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span

CPU = torch.device("cpu")
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
SHARPENED = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
GROUPED = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 1}
UNEVEN = {"linear_num_value_heads": 6, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 3}
MANY_KERNELS = ("deepseek_v2", "deepseek_v3", "qwen3_next", "qwen3_5_moe_text", "gemma4_text")  # of their own, to build
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True, "mlp_only_layers": [0]}),
    ("qwen3_moe", {**SLIDING, "rope_parameters": YARN}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False}),
    ("qwen2_moe", SLIDING),
    ("qwen3", {**SLIDING, "max_window_layers": 1, "tie_word_embeddings": True}),
    ("mixtral", {"sliding_window": 5, "head_dim": 16, "hidden_act": "gelu_pytorch_tanh"}),
    ("olmoe", {"clip_qkv": None, "num_key_value_heads": 4, "attention_bias": True}),
    ("olmoe", {"num_experts": 40, "num_experts_per_tok": 33}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
    ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": False}),
    ("gpt_oss", {"intermediate_size": 128, "rope_parameters": YARN}),  # square experts hide a transposition
    ("deepseek_v2", {**GROUPED, "q_lora_rank": 48, "routed_scaling_factor": 3.0, "rope_parameters": SHARPENED}),
    ("deepseek_v2", {"attention_bias": True, "first_k_dense_replace": 0, "rope_parameters": YARN}),
    ("deepseek_v3", {"rope_parameters": SHARPENED | {"mscale": 1.0}, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2, "topk_group": 1}),
    ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False, "attention_bias": True, **UNEVEN}),
    ("qwen3_next", {"layer_types": ["full_attention", "linear_attention"], "partial_rotary_factor": 0.5}),
    ("qwen3_5_moe_text", {"rope_parameters": YARN, "tie_word_embeddings": True, **UNEVEN}),
    ("gemma4_text", {"attention_k_eq_v": False, "final_logit_softcapping": None, "tie_word_embeddings": False}),
    ("gemma4_text", {"num_hidden_layers": 11, "attention_bias": True}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "rms_norm_eps": 0.1}),
]


def random_tokens(count, seed=0):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def clearly_routed_tokens(folder, count):
    """Tokens with no near tie in any router, which rounding could rightly break either way."""
    model, steady = reference_model(folder), []

    def chosen(outputs):
        return next(output for output in outputs if not output.is_floating_point()).sort().values

    def shake(router, inputs, outputs):
        x, generator = inputs[0].flatten(0, -2), torch.Generator().manual_seed(0)
        noisy = x * (1 + 0.02 * torch.randn(16, *x.shape, generator=generator))
        steady.append(torch.equal(chosen(router.forward(noisy.flatten(0, 1))), chosen(outputs).repeat(16, 1)))

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(shake)
    for seed in range(200):
        steady.clear()
        tokens = random_tokens(count, seed)
        model(torch.tensor([tokens]))
        if all(steady):
            return tokens
    pytest.fail("every seed has a near tie")


def run(decoder, tokens, prefill):
    """Logits for every token: the first `prefill` in one pass, and the rest as decode steps."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    pages = len(tokens) // PAGE_TOKENS + 1
    cache, table = decoder.new_cache(CacheSize(pages, 1)), ints([list(reversed(range(pages)))])
    logits = []
    for start, end in itertools.pairwise([0, *range(prefill, len(tokens) + 1)]):
        batch = ForwardBatch(ints([start]), table, state_slots=ints([0]))
        if start == 0:
            batch = ForwardBatch.of_spans([Span(0, end)], table, state_slots=ints([0]))
        logits.append(decoder.logits(decoder.forward(ints(tokens[start:end]), batch, cache)))
    return torch.cat(logits).cpu()


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_logits_equal_transformers(family, config, tmp_path):
    folder = write_checkpoint(tmp_path, family, tokenizer=False, **config)
    decoder = load_in(torch.float32, planned(folder))
    tokens = random_tokens(PAGE_TOKENS + 3)
    actual = run(decoder, tokens, prefill=PAGE_TOKENS - 2)
    torch.testing.assert_close(actual, reference_logits(folder, tokens), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *(
            pytest.param(family, torch.bfloat16, marks=[pytest.mark.slow] * (family in MANY_KERNELS))
            for family in FAMILIES
        ),
        ("qwen2_moe", torch.float16),
    ],
    ids=str,
)
def test_kernels_are_as_close_to_fp32_as_transformers_in_the_same_type(family, dtype, device, tmp_path):
    folder = write_checkpoint(tmp_path, family, tokenizer=False)
    tokens = clearly_routed_tokens(folder, 7)
    actual = run(load_in(dtype, planned(folder), device), tokens, prefill=5)
    expected = reference_logits(folder, tokens)

    def errors(logits):
        return (logits - expected).norm(dim=1) / expected.norm(dim=1)

    assert errors(actual).max() <= errors(reference_logits(folder, tokens, dtype)).max()
    assert errors(actual).max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(("top_k", "experts"), [(33, 40), (2, 4097)])
def test_routing_that_the_kernels_cannot_hold_is_refused(top_k, experts, tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", tokenizer=False)
    edit_json(folder / "config.json", num_experts_per_tok=top_k, num_local_experts=experts)
    plan = planned(folder, random_weights=True)
    with standing_in(EMULATOR, CPU), pytest.raises(FileError, match=f"{top_k} of {experts} experts; on a GPU"):
        load_in(torch.bfloat16, plan)


def test_any_stack_of_layers_runs_on_embeddings_with_a_cache_of_its_own(tmp_path):
    folder, tokens = write_checkpoint(tmp_path, "qwen3_next", tokenizer=False), random_tokens(5)
    decoder, zero = load_in(torch.float32, planned(folder)), torch.zeros(1, dtype=torch.int32)
    batch = ForwardBatch.of_spans([Span(0, 5)], zero[None], state_slots=zero)
    x = decoder.embed(torch.tensor(tokens, dtype=torch.int32))
    for layer, cache in zip(decoder.layers, decoder.cache_specs, strict=True):
        x = run_layers([layer], x, batch, (cache.allocate(1, CPU),))
    torch.testing.assert_close(decoder.logits(x), reference_logits(folder, tokens), rtol=0, atol=5e-5)


def test_loading_ignores_the_default_device(tmp_path):
    folder = write_checkpoint(tmp_path, tokenizer=False, rope_parameters=YARN)
    with torch.device("meta"):
        decoder = load_in(torch.float32, planned(folder))
    tokens = random_tokens(4)
    torch.testing.assert_close(run(decoder, tokens, prefill=3), reference_logits(folder, tokens), rtol=0, atol=5e-5)
