"""The plug-in inside vLLM's own layer, in one process. `.ci/check-vllm` fetches what these need.

Without a GPU, vLLM is told that it has an H100, its tensors stay on the CPU, and our kernels run in the emulator.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm")

import vllm.model_executor.model_loader  # noqa: F401 (once the platform is CUDA, this would import compiled kernels)
from vllm.config import DeviceConfig, LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.plugins import load_plugins_by_group
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from warpsmith.errors import WarpsmithError
from warpsmith.integrations.vllm import register

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 128, 64
ACTIVATIONS = {  # vLLM's own plain definitions; to construct the first three would need its compiled kernels
    "silu": SiluAndMul.forward_native,
    "gelu": lambda both: GeluAndMul.forward_native(SimpleNamespace(approximate="none"), both),
    "gelu_tanh": lambda both: GeluAndMul.forward_native(SimpleNamespace(approximate="tanh"), both),
    "swigluoai": lambda both: SwigluOAIAndMul().forward_native(both),
}


@pytest.fixture(autouse=True)
def config(monkeypatch):
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = VllmConfig(device_config=DeviceConfig(place.type))
    if place.type == "cpu":
        platform = type(current_platform)
        monkeypatch.setattr(platform, "_enum", PlatformEnum.CUDA)
        monkeypatch.setattr(platform, "get_device_capability", lambda *_, **__: DeviceCapability(9, 0))
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setenv("WARPSMITH_VLLM", "1")
    register()
    init_workspace_manager(place)
    with set_current_vllm_config(config), torch.inference_mode():
        yield config
    reset_workspace_manager()


@pytest.fixture
def build(config, monkeypatch):
    def build(rank=0, ranks=1, **options):
        monkeypatch.setattr(moe_config, "get_tensor_model_parallel_rank", lambda: rank)
        name = f"model.layers.{len(config.compilation_config.static_forward_context)}.experts"
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INNER}
        options = sizes | {"params_dtype": torch.bfloat16} | options
        return FusedMoEFactory(**options, tp_size=ranks, dp_size=1, pcp_size=1, prefix=name).routed_experts

    return build


def normal(*shape, scale=1.0):
    return (scale * torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))).bfloat16()


W1, W2 = normal(EXPERTS, 2 * INNER, HIDDEN, scale=0.3), normal(EXPERTS, HIDDEN, INNER, scale=0.1)
B1, B2 = normal(EXPERTS, 2 * INNER + 1)[:, 1:], normal(EXPERTS, HIDDEN)


def load(layer, device, biased=False):
    """Through vLLM's loader, which keeps the share of the layer's rank."""
    for expert in range(EXPERTS):
        for shard, weight in ("w1", W1[expert, :INNER]), ("w3", W1[expert, INNER:]), ("w2", W2[expert]):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            layer.weight_loader(getattr(layer, name), weight, name, shard, expert)
    if biased:
        layer.w13_bias.copy_(B1), layer.w2_bias.copy_(B2)
    layer.quant_method.process_weights_after_loading(layer.to(device))
    return layer


def routed(tokens, top_k=TOP_K):
    weights, ids = normal(tokens, EXPERTS).float().softmax(1).topk(top_k)
    return normal(tokens, HIDDEN), weights, ids.int()


def run(layer, *inputs):
    return layer.forward_modular(*(tensor.to(layer.w2_weight.device) for tensor in inputs)).float().cpu()


def expected(x, weights, ids, activation="silu", biased=False):
    both = torch.einsum("th,eih->tei", x.float(), W1.float()) + biased * B1
    outputs = torch.einsum("tei,ehi->teh", ACTIVATIONS[activation](both), W2.float()) + biased * B2
    shares = (F.one_hot(ids.long() + 1, EXPERTS + 1)[..., 1:] * weights[..., None]).sum(1)
    return torch.einsum("te,teh->th", shares, outputs)


def assert_near(ours, theirs):
    """Each row, within a few roundings to BF16."""
    assert ((ours - theirs).norm(dim=1) <= 0.01 * theirs.norm(dim=1)).all()


def test_vllm_finds_the_entry_and_may_call_it_twice(build):
    load_plugins_by_group("vllm.general_plugins")["warpsmith"]()
    assert build().quant_method.experts_cls.__name__ == "WarpsmithExperts"


def test_it_does_not_displace_another_plug_in(monkeypatch):
    monkeypatch.setitem(op_registry_oot, "UnquantizedFusedMoEMethod", dict)
    with pytest.raises(WarpsmithError, match="another plug-in"):
        register()


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_biases(build, device, activation, tokens):
    layer, inputs = load(build(activation=activation, has_bias=True), device, biased=True), routed(tokens)
    assert_near(run(layer, *inputs), expected(*inputs, activation, biased=True))


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])
@pytest.mark.parametrize(("ranks", "tokens"), [(1, 20), (2, 2), (2, 20), (4, 20)])
def test_the_ranks_of_a_parallel_layer_sum_to_the_whole(config, build, device, by_expert, ranks, tokens):
    config.parallel_config.enable_expert_parallel = by_expert
    x, weights, ids = routed(tokens)
    ids[0], ids[1, 0] = -1, -1
    layers = [load(build(rank, ranks), device) for rank in range(ranks)]
    shard = (EXPERTS // ranks, HIDDEN, INNER) if by_expert else (EXPERTS, HIDDEN, INNER // ranks)
    assert {layer.w2_weight.shape for layer in layers} == {shard}
    assert_near(sum(run(layer, x, weights, ids) for layer in layers), expected(x, weights, ids))


def test_routing_weights_on_the_input_apply_once(build, device):
    layer, (x, weights, ids) = load(build(top_k=1, apply_router_weight_on_input=True), device), routed(5, top_k=1)
    assert_near(run(layer, x, weights, ids), expected(x * weights.bfloat16(), torch.ones_like(weights), ids))


def test_a_long_prompt_goes_to_triton(build, device, launches, monkeypatch):
    layer, calls = load(build(), device), []
    monkeypatch.setattr(TritonExperts, "apply", lambda _, **call: calls.append(len(call["hidden_states"])))
    run(layer, *routed(513))
    assert (calls, launches) == ([513], [])
    run(layer, *routed(1))
    assert calls == [513]


@pytest.mark.parametrize("wish", ["post_gemm2_hook", "defer_finalize"])
def test_a_model_that_wants_results_before_their_sum_gets_tritons(build, device, launches, monkeypatch, wish):
    layer, calls = load(build(), device), []
    run(layer, *routed(1))
    launched = len(launches)
    setattr(layer.quant_method.moe_kernel.fused_experts, wish, print)
    monkeypatch.setattr(TritonExperts, "apply", lambda _, **call: calls.append(len(call["hidden_states"])))
    run(layer, *routed(1))
    assert (calls, len(launches)) == ([1], launched)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
        {"activation": "swiglustep"},
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0},
        {"swiglu_limit": 10.0},
        {"params_dtype": torch.float32},
        {"intermediate_size": 24, "ranks": 2},
        {"num_experts": 64, "top_k": 33},
    ],
    ids=str,
)
def test_a_layer_that_we_cannot_compute_stays_vllms(build, options):
    assert build(**options).quant_method.experts_cls.__module__.startswith("vllm.")


@pytest.mark.parametrize("wish", ["back end", "invariance", "LoRA"])
def test_what_the_user_asked_of_vllm_comes_first(config, build, monkeypatch, wish):
    if wish == "back end":
        config.kernel_config.moe_backend = "triton"
    elif wish == "invariance":
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    else:
        config.lora_config = LoRAConfig()
    assert build().quant_method.experts_cls is TritonExperts
