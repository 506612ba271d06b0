"""`moe` as the experts of vLLM's unquantised MoE layer.

vLLM keeps the router, the sharding of the weights and all traffic between GPUs. Its Triton experts take the weights
as they are stored, as `moe` does, so they stand behind ours for any call that ours do not take.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.platforms import current_platform

from warpsmith.errors import WarpsmithError
from warpsmith.ops.moe import moe
from warpsmith.ops.moe.select import SKINNY_ASSIGNMENTS
from warpsmith.ops.route.routing import MAX_EXPERTS, MAX_SLOTS

_logger = init_logger("vllm.warpsmith")  # vLLM prints only what is logged under its own name

# Ours by vLLM's names. Its "swigluoai" has gate and up rows interleaved, and the same constants as our default.
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "swiglu_oai"}


def install() -> None:
    name = UnquantizedFusedMoEMethod.__name__
    if name not in op_registry_oot:
        CustomOp.register_oot(WarpsmithMethod, name=name)
    if (owner := op_registry_oot[name]) is not WarpsmithMethod:
        raise WarpsmithError(f"another plug-in, {owner.__module__}, has replaced vLLM's MoE layer; switch one off")


class WarpsmithMethod(UnquantizedFusedMoEMethod):  # type: ignore[misc]
    unquantized_backend: Any

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        if self.unquantized_backend is UnquantizedMoeBackend.NONE:  # vLLM is about to quantise the layer
            return
        if obstacle := _obstacle(moe):
            _logger.warning_once("Warpsmith leaves an MoE layer to vLLM: %s.", obstacle)
        else:
            self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, WarpsmithExperts
            _logger.info_once("Warpsmith computes the routed experts.")


class WarpsmithExperts(TritonExperts):  # type: ignore[misc]
    def apply(self, **call: Any) -> Any:
        x, ids, weights = call["hidden_states"], call["topk_ids"], call["topk_weights"]
        activation = _ACTIVATIONS.get(call["activation"].value)
        if (
            ids.numel() > SKINNY_ASSIGNMENTS  # beyond one launch of ours, sorting the tokens first is faster
            or ids.dtype not in (torch.int32, torch.int64)
            or activation is None
            or self.activation_config.clamp_limit is not None
            or self.post_gemm2_hook is not None  # the model wants each expert's result before the sum,
            or self.defer_finalize  # or does the sum itself
        ):
            return super().apply(**call)

        def halves(both: Tensor) -> Tensor | tuple[Tensor, Tensor]:
            return (both[:, 0::2], both[:, 1::2]) if activation == "swiglu_oai" else both

        moe(
            x,
            halves(call["w1"]),
            call["w2"],
            ids if call["expert_map"] is None else _local_ids(ids, call["expert_map"]),
            torch.ones_like(weights) if call["apply_router_weight_on_input"] else weights,
            activation=activation,
            gate_up_bias=None if self.w1_bias is None else halves(self.w1_bias),
            down_bias=self.w2_bias,
            out=call["output"],
        )
        return None


def _local_ids(ids: Tensor, expert_map: Tensor) -> Tensor:
    """-1 for another GPU's experts, and for padding, whose -1 would otherwise read the last entry of the map."""
    inside = ids.clamp(0, len(expert_map) - 1)
    return torch.where(inside == ids, expert_map[inside], -1)


def _obstacle(config: Any) -> str | None:
    """Why a layer with this `FusedMoEConfig` should stay as vLLM made it, if it should."""
    parallel = config.moe_parallel_config
    if not (current_platform.is_cuda() and current_platform.has_device_capability(80)):
        return "the device is not an NVIDIA GPU from Ampere on"
    if config.moe_backend != "auto":
        return f"the back end {config.moe_backend} was asked for"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance was asked for"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if parallel.use_moonep_kernels or not TritonExperts.activation_format().is_superset(config.activation_format):
        return f"{parallel.all2all_backend} delivers tokens in a layout of its own"
    if config.in_dtype not in (torch.bfloat16, torch.float16):
        return f"its type is {config.in_dtype}"
    if config.activation.value not in _ACTIVATIONS:
        return f"its activation is {config.activation.value}"
    if config.swiglu_limit is not None:
        return "its activation has a clamp of its own"
    if config.hidden_dim % 8 or config.intermediate_size_per_partition % 8:
        return "its widths on one GPU are not multiples of 8"
    if not 0 < config.num_local_experts <= MAX_EXPERTS or config.experts_per_token > MAX_SLOTS:
        return f"it takes {config.experts_per_token} experts a token and has {config.num_local_experts} on one GPU"
    supported, reason = TritonExperts.is_supported_config(TritonExperts, config, None, None, config.activation_format)
    return None if supported else f"Triton could not stand behind it, since its {reason}"
