"""Warpsmith's MoE layer and attention inside transformers' models.

warpsmith.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="warpsmith", attn_implementation="warpsmith")
"""

from typing import Any

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.integrations import attention, masks
from warpsmith.integrations.gating import identify
from warpsmith.ops.moe import Activation, moe

NAME = "warpsmith"


def register() -> None:
    """Make "warpsmith" an `experts_implementation` and an `attn_implementation`. Calling it again does no harm."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise WarpsmithError(f"this needs transformers 5.17 or newer, but: {error}") from error
    ExpertsInterface.register(NAME, _forward)
    AttentionInterface.register(NAME, attention.forward)
    AttentionMaskInterface.register(NAME, masks.describe)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An experts module's `forward`. Expert parallelism gives absent ones the id E, which `moe` skips."""
    if not module.has_gate:
        raise _unsupported(module, "its experts have no gate")
    known = getattr(module, "_warpsmith_activation", None)
    activation = known[1] if known and known[0] == _gate_settings(module) else _find_activation(module)
    dtype, kind = module.down_proj.dtype, hidden_states.device.type
    if dtype == torch.float32 and torch.is_autocast_enabled(kind):  # master weights, cast as for any `Linear`
        dtype = torch.get_autocast_dtype(kind)
    result = moe(
        hidden_states.to(dtype),
        _gate_and_up(module, _rows(module, module.gate_up_proj).to(dtype)),
        _rows(module, module.down_proj).to(dtype),
        top_k_index,
        top_k_weights,
        activation=activation.name,
        alpha=activation.alpha,
        limit=activation.limit,
        gate_up_bias=_gate_and_up(module, module.gate_up_proj_bias.to(dtype)) if module.has_bias else None,
        down_bias=module.down_proj_bias.to(dtype) if module.has_bias else None,
    )
    return result.to(hidden_states.dtype)


def _gate_and_up(module: Any, both: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    return both if module.is_concatenated else (both[:, 0::2], both[:, 1::2])


def _rows(module: Any, weight: Tensor) -> Tensor:
    """`weight` as [experts, outputs, inputs], with each output's weights side by side in memory."""
    if hasattr(weight, "__tensor_flatten__"):
        raise _unsupported(module, f"its weights are a {type(weight).__name__}, not plain tensors")
    if not module.is_transposed:
        return weight
    if weight.stride(1) != 1:
        _transpose_storage(weight)
    return weight.mT


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _transpose_storage(weight: Tensor) -> None:
    """Change a parameter's order in memory, but not its shape or values.

    There is no second copy to go stale: `load_state_dict`, `to` and other implementations all use this one.
    """
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ArgumentError("the model's first call lays out its experts: make it before capturing a CUDA graph")
    with torch.inference_mode(weight.is_inference()):
        weight.data = weight.data.mT.contiguous().mT


def _gate_settings(module: Any) -> tuple[Any, float, float]:
    """What families build their gate from: a function, or the two constants of a clamped SwiGLU."""
    usual = Activation()
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", usual.alpha))
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", usual.limit))
    return getattr(module, "act_fn", None), alpha, limit


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_activation(module: Any) -> Activation:
    def gate(gates: Tensor, ups: Tensor) -> Tensor:
        both = torch.stack([gates, ups], dim=1 if module.is_concatenated else 2)
        result: Tensor = module._apply_gate(both.flatten(1))
        return result

    _, alpha, limit = settings = _gate_settings(module)
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    activation = identify(gate, inner, alpha, limit)
    if activation is None:
        raise _unsupported(module, "its gate is not SiLU, GELU or gpt-oss's clamped SwiGLU")
    module._warpsmith_activation = settings, activation
    return activation


def _unsupported(module: Any, reason: str) -> ArgumentError:
    return ArgumentError(
        f'experts_implementation="{NAME}" cannot run {type(module).__name__}: {reason}. Use "grouped_mm".'
    )
