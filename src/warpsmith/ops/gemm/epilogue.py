"""The host's side of `epilogue.cuh`, and its reference."""

import torch


def bias_argument(bias: torch.Tensor | None) -> tuple[torch.Tensor | None, int, int]:
    """A kernel's `Bias`, from [N] or [experts, N]."""
    return (None, 0, 0) if bias is None else (bias, bias.stride(0), bias.stride(-1))


def finish(value: torch.Tensor, residual: torch.Tensor | None, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """residual + scale * value."""
    if residual is not None:
        return torch.add(residual, value, alpha=scale).to(dtype)
    return (value if scale == 1 else value.float() * scale).to(dtype)
