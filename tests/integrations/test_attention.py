"""`attn_implementation="warpsmith"` against transformers' eager attention, on small random models."""

import pytest
import torch
import transformers

import warpsmith.integrations.transformers
from tests.integrations.test_transformers import COMMON, FAMILIES, randomize
from warpsmith import WarpsmithError, jit

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16, "pad_token_id": 0}
MODELS = {
    "qwen3_moe": {},
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4},  # sinks, and a window in every second layer
    "deepseek_v3": {"num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 8},
}
TOKENS = torch.randint(1, 64, (3, 9), generator=torch.Generator().manual_seed(0))


def padding(*rows):
    return torch.tensor([[mark == "x" for mark in row] for row in rows]).long()


LEFT = padding("xxxxxxxxx", "...xxxxxx", "........x")
ENDS = padding("xxxxxx...", "..xxxx...", "xxxxxxxxx")
BETWEEN = padding("xx..xxx.x", ".xxx.xx..", "xxxxxxxxx")


def pair(family, kind=transformers.AutoModelForCausalLM, **changes):
    warpsmith.integrations.transformers.register()
    settings = COMMON | FAMILIES.get(family, {}) | SMALL | MODELS.get(family, {}) | changes
    return [
        randomize(kind.from_config(transformers.AutoConfig.for_model(family, **settings), attn_implementation=name))
        for name in ("warpsmith", "eager")
    ]


def assert_same(models, **inputs):
    ours, eager = (model(TOKENS, **inputs)[0] for model in models)
    mask = inputs.get("attention_mask")
    real = ... if mask is None else mask.bool()
    assert ours.isfinite().all()
    torch.testing.assert_close(ours[real], eager[real], atol=1e-3, rtol=1e-3)


def assert_same_generation(models, mask, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours, eager = (model.generate(TOKENS, attention_mask=mask, **options) for model in models)
    assert ours.sequences.equal(eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", MODELS)
def test_logits_with_padding_and_with_packed_sequences(family):
    models = pair(family)
    for mask in None, LEFT, ENDS:
        assert_same(models, attention_mask=mask)
    assert_same(models, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]]), use_cache=False)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_sequences_from_the_flattening_collator_do_not_see_each_other(family, use_cache):
    (ours, eager), sequences = pair(family), TOKENS[0].split([3, 6])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    packed = ours(**collate([{"input_ids": tokens} for tokens in sequences]), use_cache=use_cache).logits
    alone = torch.cat([eager(tokens[None]).logits for tokens in sequences], 1)
    torch.testing.assert_close(packed, alone, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", MODELS)
def test_generation(family, cache):
    assert_same_generation(pair(family), LEFT, cache_implementation=cache)


@pytest.mark.parametrize("family", ["qwen3_moe", "mistral"])
def test_a_later_chunk_in_a_static_cache_with_no_mask(family):
    logits = []
    for model in pair(family):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        with torch.no_grad():
            logits.append([model(chunk, cache=cache).logits for chunk in TOKENS.split([2, 4, 3], 1)])
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_padding_between_tokens():
    models = pair("qwen3_moe")
    assert_same(models, attention_mask=BETWEEN)
    for cache in "dynamic", "static":
        assert_same_generation(models, BETWEEN[[0, 0, 2]], cache_implementation=cache)


def test_an_encoder():
    models = pair("bert", transformers.AutoModel)
    for mask in None, ENDS, BETWEEN:
        assert_same(models, attention_mask=mask)


@pytest.mark.parametrize(
    ("family", "changes", "inputs", "reason"),
    [
        ("gemma2", {}, {}, "softcap"),
        ("deepseek_v4", {"n_routed_experts": 4, "head_dim": 64}, {}, "edits its mask"),
        ("mistral", {}, {"attention_mask": BETWEEN}, "between tokens"),
        ("mistral", {}, {"attention_mask": torch.zeros(3, 1, 9, 9)}, "given whole"),
        ("mistral", {}, {"attention_mask": LEFT, "cu_seq_lens_q": torch.tensor([0, 27])}, "cu_seq_lens_q together"),
        ("mistral", {"attention_dropout": 0.1}, {}, "dropout"),
        ("mistral", {"is_causal": False}, {}, "sliding_window_bidirectional_overlay"),
    ],
)
def test_what_it_cannot_compute_is_refused(family, changes, inputs, reason):
    with pytest.raises(WarpsmithError, match=reason):
        pair(family, **changes)[0].train()(TOKENS, **inputs)


def test_a_new_option_of_a_familys_eager_attention_is_refused(monkeypatch):
    def eager(module, query, key, value, attention_mask, novelty=None, **options): ...

    model = pair("mistral")[0]
    monkeypatch.setattr(transformers.models.mistral.modeling_mistral, "eager_attention_forward", eager)
    with pytest.raises(WarpsmithError, match="MistralAttention's novelty"):
        model(TOKENS, novelty=2.0)


def test_a_backward_pass_is_refused():
    loss = pair("mistral")[0](TOKENS, labels=TOKENS).loss
    with pytest.raises(WarpsmithError, match="no backward pass"):
        loss.backward()


@pytest.mark.slow
def test_a_model_compiles_as_one_graph():
    ours, eager = pair("mistral", sliding_window=None, num_hidden_layers=1)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_same([compiled, eager], attention_mask=LEFT)


@torch.no_grad()
def test_the_kernels_are_as_near_as_eager_attention_in_bf16(device, launches):
    ours, eager = pair("mistral", head_dim=64, num_hidden_layers=1)
    tokens, mask = TOKENS.to(device), LEFT.to(device)
    exact = eager.to(device)(tokens, mask).logits[mask.bool()]
    errors = [
        (model.to(device, torch.bfloat16)(tokens, mask).logits[mask.bool()] - exact).norm() for model in (ours, eager)
    ]
    assert launches == ["hopper_attention" if jit.gpu_for(device).hopper else "prefill_attention"]
    assert errors[0] <= 1.1 * errors[1]
