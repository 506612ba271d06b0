"""`moe` as one of transformers' experts implementations.

A module's flags say how its weights are laid out, but new releases add flags, and a family may do more than its flags
say. So each module is compared with its own `forward` at its first call, and refused if the two differ.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from warpsmith.errors import ArgumentError
from warpsmith.integrations.gating import identify
from warpsmith.ops.moe import Activation, moe

_MATRICES = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")

_PROBE_SCALES = (1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 4.0, 8.0)  # one for each token; the large ones meet clamps

# Of the RMS of the tokens' relative errors. Eager mode rounds after every operation, and may multiply FP32 as TF32.
_BF16_TOLERANCE, _TOLERANCE = 3e-2, 5e-3


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Expert parallelism gives absent experts the id E, which `moe` skips."""
    known = getattr(module, "_warpsmith_activation", None)
    if known and known[0] == _gate_settings(module):
        activation = known[1]
    else:
        activation = _verify(module, hidden_states, top_k_index, top_k_weights)
    return _compute(module, activation, hidden_states, top_k_index, top_k_weights)


def _compute(module: Any, activation: Activation, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if not getattr(module, "has_post_expert_norm", False):
        return _weighted_sum(module, activation, x, ids, weights).to(x.dtype)
    # The norm comes before the routing weight, so each (token, expert) pair runs as a token of its own.
    pairs, count = ids.reshape(-1, 1), module.down_proj.shape[0]
    ones = torch.ones_like(pairs, dtype=weights.dtype)
    outputs = _weighted_sum(module, activation, x.repeat_interleave(ids.shape[1], 0), pairs, ones)
    outputs = module._apply_post_expert_norm(outputs, pairs[:, 0].clamp(max=count - 1))
    weighted: Tensor = outputs.unflatten(0, ids.shape) * weights.float().masked_fill(ids >= count, 0)[..., None]
    return weighted.sum(1).to(x.dtype)


def _weighted_sum(module: Any, activation: Activation, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    dtype = _compute_dtype(module, x.device)
    return moe(
        x.to(dtype),
        _gate_and_up(module, _rows(module, module.gate_up_proj).to(dtype)),
        _rows(module, module.down_proj).to(dtype),
        ids,
        weights,
        activation=activation.name,
        alpha=activation.alpha,
        limit=activation.limit,
        gate_up_bias=_gate_and_up(module, module.gate_up_proj_bias.to(dtype)) if module.has_bias else None,
        down_bias=module.down_proj_bias.to(dtype) if module.has_bias else None,
    )


def _compute_dtype(module: Any, device: torch.device) -> torch.dtype:
    """Autocast casts FP32 master weights, as for any `Linear`."""
    stored: torch.dtype = module.down_proj.dtype
    casts = stored == torch.float32 and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if casts else stored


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
    _refuse_capture(weight)
    with torch.inference_mode(weight.is_inference()):
        weight.data = weight.data.mT.contiguous().mT


def _refuse_capture(tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ArgumentError("a model's first call checks and lays out its experts: make it before capturing a graph")


def _gate_settings(module: Any) -> tuple[Any, float, float | None]:
    """What families build their gate from: a function, or the two constants of a clamped SwiGLU."""
    usual = Activation()
    alpha = getattr(module, "alpha", getattr(module, "swiglu_alpha", usual.alpha))
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", usual.limit))
    return getattr(module, "act_fn", None), alpha, limit


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _verify(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Activation:
    """The activation with which we compute what the module does. It is remembered on the module."""
    _refuse_capture(x)
    if not module.has_gate:
        raise _unsupported(module, "its experts have no gate")
    used = _MATRICES + _BIASES if module.has_bias else _MATRICES
    # A gain that starts at one would pass the comparison, and then never be trained.
    if unused := [name for name, _ in module.named_parameters(recurse=False) if name not in used]:
        raise _unsupported(module, f"we would leave out its {', '.join(unused)}")
    # Selective activation checkpointing records a forward pass's operations, and expects the same ones again.
    with _disable_current_modes(), torch.no_grad():
        activation = _find_activation(module)
        _compare(module, activation, *_probe(module, x, ids, weights))
    module._warpsmith_activation = _gate_settings(module), activation
    return activation


def _find_activation(module: Any) -> Activation:
    def gate(gates: Tensor, ups: Tensor) -> Tensor:
        both = torch.stack([gates, ups], dim=1 if module.is_concatenated else 2)
        result: Tensor = module._apply_gate(both.flatten(1))
        return result

    _, alpha, limit = _gate_settings(module)
    inner = module.down_proj.shape[1 if module.is_transposed else 2]
    activation = identify(gate, inner, alpha, float("inf") if limit is None else limit)
    if activation is None:
        raise _unsupported(module, "its gate is not SiLU, GELU or gpt-oss's clamped SwiGLU")
    return activation


def _probe(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs like the call's. Its own would prove nothing if they were a warm-up's zeros."""
    with torch.device("cpu"):
        generator, scales = torch.Generator().manual_seed(0), torch.tensor(_PROBE_SCALES)[:, None]
        tokens = scales * torch.randn(len(scales), x.shape[-1], generator=generator)
        # An expert-parallel rank may hold fewer experts than a token has slots.
        scores = torch.rand(len(scales), module.down_proj.shape[0], generator=generator)
        top = scores.topk(min(ids.shape[-1], scores.shape[1]))
    return tokens.bfloat16().to(x), top.indices.to(x.device), (top.values / 2).bfloat16().to(weights)


def _compare(module: Any, activation: Activation, x: Tensor, ids: Tensor, weights: Tensor) -> None:
    ours = _compute(module, activation, x, ids, weights).float()
    with torch.autocast(x.device.type, enabled=False):
        theirs = _own_forward(module)(module, x.to(module.down_proj.dtype), ids, weights).float()
    dtypes = (x.dtype, _compute_dtype(module, x.device))
    floor = max(torch.finfo(dtype).tiny for dtype in dtypes) * x.shape[1] ** 0.5  # subnormals have fewer bits
    errors = (ours - theirs).norm(dim=1) / (theirs.norm(dim=1) + floor)
    error = errors.where(theirs.isfinite().all(1), 0).square().mean().sqrt().item()  # FP16 may overflow in theirs
    if not error <= (_BF16_TOLERANCE if torch.bfloat16 in dtypes else _TOLERANCE):
        raise _unsupported(module, f"our result differs from its own forward's by {error:.1%}", instead="eager")


def _own_forward(module: Any) -> Callable[..., Tensor]:
    """The method that transformers' decorator replaced with its dispatch. A subclass's would call us again."""
    for cls in type(module).__mro__:
        method = vars(cls).get("forward")
        if inspect.isfunction(method) and method.__code__.co_qualname.startswith("use_experts_implementation."):
            own: Callable[..., Tensor] = inspect.unwrap(method)
            return own
    raise _unsupported(module, "it has no forward of its own to check ours against")


def _unsupported(module: Any, reason: str, instead: str = "grouped_mm") -> ArgumentError:
    return ArgumentError(
        f'experts_implementation="warpsmith" cannot run {type(module).__name__}: {reason}. Use "{instead}".'
    )
