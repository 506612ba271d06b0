import copy
import inspect

import pytest
import torch
import transformers
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import warpsmith.integrations.transformers
from warpsmith import WarpsmithError

COMMON = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 40,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
DEEPSEEK = {"n_routed_experts": 8, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": 6},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 6},
    "granitemoe": {"num_local_experts": 6},
    "phimoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "glm4_moe": DEEPSEEK,
    "deepseek_v3": {**DEEPSEEK, "q_lora_rank": 32, "kv_lora_rank": 32},
}
TOKENS = torch.arange(6).view(2, 3)


@pytest.fixture(autouse=True)
def registered():
    warpsmith.integrations.transformers.register()


def configure(family, **changes):
    return transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)


def randomize(module, seed=0):
    """Values that are exact in BF16, and large enough to reach gpt-oss's clamps."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data.copy_((0.5 * torch.randn(weight.shape, generator=generator)).bfloat16())
    return module.eval()


def build(family, implementation, seed=0, **changes):
    config = configure(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    return randomize(model, seed)


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "has_gate"))


def layer_inputs(tokens=3):
    generator = torch.Generator().manual_seed(1)
    weights, ids = torch.rand(tokens, 4, generator=generator).topk(2)
    return torch.randn(tokens, 64, generator=generator).bfloat16().float(), ids, weights.bfloat16().float()


def assert_close(ours, theirs, tolerance=1e-5):
    """Each token on its own, so that one wrong row cannot hide."""
    assert ours.shape == theirs.shape
    assert ((ours.float().cpu() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < tolerance


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_match_eager(family):
    ours = build(family, "warpsmith")
    assert_close(ours(TOKENS).logits, build(family, "eager")(TOKENS).logits)
    assert hasattr(experts_of(ours), "_warpsmith_activation")


@pytest.mark.parametrize(
    ("family", "tokens", "dtype"),
    [("qwen3_moe", 1, torch.float16), ("gpt_oss", 1, torch.bfloat16), ("gpt_oss", 9, torch.bfloat16)],
)
@torch.no_grad()
def test_the_kernels_match_eager(device, family, tokens, dtype):
    x, ids, weights = layer_inputs(tokens)
    ours = experts_of(build(family, "warpsmith")).to(device, dtype)
    result = ours(x.to(device, dtype), ids.to(device), weights.to(device, dtype))
    assert result.dtype == dtype
    assert_close(result, experts_of(build(family, "eager"))(x, ids, weights), 0.01)


def test_a_saved_model_generates_on_the_kernels(device, tmp_path):
    build("mixtral", "eager").save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path, dtype=torch.float16, experts_implementation="warpsmith").to(device)
    ours = model.generate(TOKENS.to(device), max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        theirs = load(tmp_path, experts_implementation="eager")(ours.sequences.cpu()[:, :-1]).logits[:, -2:]
    assert_close(torch.stack(ours.logits, dim=1), theirs, 0.02)


@pytest.mark.parametrize("name", ["swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
@torch.no_grad()
def test_activations(name):
    ours, theirs = (experts_of(build("mixtral", kind, hidden_act=name)) for kind in ("warpsmith", "eager"))
    x, ids, weights = layer_inputs()
    assert_close(ours(x / 4, ids, weights), theirs(x / 4, ids, weights))


@pytest.mark.parametrize("name", ["relu", "relu2", "quick_gelu", "gelu_10", "prelu"])
def test_another_activation_is_refused(name):
    with pytest.raises(WarpsmithError, match="cannot run MixtralExperts: its gate is not"):
        build("mixtral", "warpsmith", hidden_act=name)(TOKENS)


def standalone(family, name, implementation, **changes):
    config = configure(
        family, num_local_experts=4, n_routed_experts=4, experts_implementation=implementation, **changes
    )
    family = family.removesuffix("_text")
    module = getattr(transformers.models, family)
    return randomize(getattr(getattr(module, f"modeling_{family}"), name)(config))


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [("deepseek_v4", "DeepseekV4Experts", "its gate is not"), ("nemotron_h", "NemotronHExperts", "no gate")],
)
def test_a_gate_with_a_clamp_of_its_own_or_none_is_refused(family, name, reason):
    with pytest.raises(WarpsmithError, match=reason):
        standalone(family, name, "warpsmith")(*layer_inputs())


@torch.no_grad()
def test_transposed_weights_that_are_not_interleaved():
    ours, theirs = (
        standalone("openai_privacy_filter", "OpenAIPrivacyFilterExperts", kind) for kind in ("warpsmith", "eager")
    )
    assert_close(ours(*layer_inputs()), theirs(*layer_inputs()))


def normed(implementation):
    return standalone("muse_spark_text", "MuseSparkExperts", implementation, moe_hidden_size=64)


def test_a_norm_after_each_expert_with_its_gradients_and_an_absent_expert():
    def run(module):
        x, ids, weights = layer_inputs()
        ids[0, 1] = 4
        result = module(x.requires_grad_(), ids, weights.requires_grad_())
        return result, torch.autograd.grad(result.square().mean(), [x, weights, *module.parameters()])

    torch.testing.assert_close(run(normed("warpsmith")), run(normed("eager")))


@torch.no_grad()
def test_a_norm_after_each_expert_on_the_kernels(device):
    x, ids, weights = layer_inputs()
    result = normed("warpsmith").to(device, torch.bfloat16)(x.to(device).bfloat16(), ids.to(device), weights.to(device))
    assert_close(result, normed("eager")(x, ids, weights), 0.01)


def new_family(change):
    """Mixtral's experts, with a `forward` that does more than any flag says."""

    @use_experts_implementation
    class NewExperts(MixtralExperts):
        def forward(self, x, ids, weights):
            return change(lambda x: inspect.unwrap(MixtralExperts.forward)(self, x, ids, weights), x)

    return randomize(NewExperts(configure("mixtral", experts_implementation="warpsmith")))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda experts, x: 1.05 * experts(x), id="scale"),
        pytest.param(lambda experts, x: experts(x.clamp(-7, 7)), id="clamp"),
        pytest.param(lambda experts, x: experts(torch.rms_norm(x, [64])), id="norm"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_no_flag_mentions_is_refused_even_in_a_warm_up_on_zeros(change, dtype):
    experts, (x, ids, weights) = new_family(change).to(dtype), layer_inputs()
    for _ in range(2):
        with pytest.raises(WarpsmithError, match="NewExperts: our result differs from its own forward's by"):
            experts(torch.zeros_like(x, dtype=dtype), ids, weights)


def test_the_comparison_runs_once_and_draws_no_random_numbers():
    calls = []
    experts = new_family(lambda experts, x: calls.append(x) or experts(x))
    state = torch.get_rng_state()
    for _ in range(3):
        experts(*layer_inputs())
    assert len(calls) == 1
    assert torch.get_rng_state().equal(state)


def test_a_parameter_that_would_never_be_trained_is_refused():
    experts = new_family(lambda run, x: experts.gain * run(x))
    experts.gain = torch.nn.Parameter(torch.ones(64))
    with pytest.raises(WarpsmithError, match="leave out its gain"):
        experts(*layer_inputs())


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [("gpt_oss", "limit", 2.0), ("gpt_oss", "alpha", 1.0), ("mixtral", "act_fn", torch.nn.GELU())],
)
@torch.no_grad()
def test_a_gate_that_changes_after_the_first_call_is_followed(family, name, value):
    ours, theirs = (experts_of(build(family, kind)) for kind in ("warpsmith", "eager"))
    ours(*layer_inputs())
    for module in (ours, theirs):
        setattr(module, name, value)
    assert_close(ours(*layer_inputs()), theirs(*layer_inputs()))


@torch.no_grad()
def test_an_expert_on_another_rank_adds_nothing():
    x, ids, weights = layer_inputs()
    absent = torch.tensor([False, True]).expand(3, 2)
    ours = experts_of(build("gpt_oss", "warpsmith"))(x, ids.masked_fill(absent, 4), weights)
    assert_close(ours, experts_of(build("gpt_oss", "eager"))(x, ids, weights.masked_fill(absent, 0)))


@torch.no_grad()
def test_transposed_weights_are_laid_out_once_and_in_place():
    model = build("gpt_oss", "warpsmith")
    experts, before = experts_of(model), copy.deepcopy(model.state_dict())
    parameter = experts.gate_up_proj
    with torch.inference_mode():
        model(TOKENS)
    address = parameter.data_ptr()
    model(TOKENS)
    assert experts.gate_up_proj is parameter
    assert parameter.data_ptr() == address
    assert parameter.mT.is_contiguous()
    assert not any(isinstance(value, torch.Tensor) for value in vars(experts).values())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["copy", "assign", "edit", "convert", "save", "switch"])
@torch.no_grad()
def test_transposed_weights_never_go_stale(change, tmp_path):
    ours, theirs = build("gpt_oss", "warpsmith"), build("gpt_oss", "eager")
    with torch.inference_mode():
        ours(TOKENS)
    match change:
        case "copy" | "assign":
            ours.load_state_dict(copy.deepcopy(randomize(theirs, 5).state_dict()), assign=change == "assign")
        case "edit":
            for model in (ours, theirs):
                experts_of(model).down_proj.data[:, 0] = 3
        case "convert":
            for model in (ours, theirs):
                experts_of(model).to(torch.float8_e4m3fn).float()
        case "save":
            ours.save_pretrained(tmp_path)
            ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        case "switch":
            ours.set_experts_implementation("grouped_mm")
    assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_every_gradient_matches_eager(family, checkpointed):
    def gradients(model):
        if checkpointed:
            model.train().activation_checkpointing_enable()
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    torch.testing.assert_close(gradients(build(family, "warpsmith")), gradients(build(family, "eager")))


@torch.no_grad()
def test_a_model_that_has_run_once_compiles_whole():
    experts = experts_of(build("gpt_oss", "warpsmith"))
    eager = experts(*layer_inputs())
    assert_close(torch.compile(experts, fullgraph=True, backend="aot_eager")(*layer_inputs()), eager)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_autocast_brings_fp32_weights_to_the_kernels(device, family):
    ours, theirs = experts_of(build(family, "warpsmith")).to(device), experts_of(build(family, "eager"))
    inputs = layer_inputs(9)
    with torch.autocast(device.type, torch.bfloat16):
        result = ours(*(tensor.to(device) for tensor in inputs))
    expected = theirs(*inputs)
    assert result.dtype == torch.float32
    assert_close(result, expected, 0.01)
    (result.square().sum() + expected.square().sum().to(device)).backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(own.grad.flatten(), other.grad.flatten(), 0.02)
