"""The dense product in plain PyTorch."""

import torch


def reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    if x.is_cuda and out_dtype != x.dtype:  # only there can PyTorch hand over its sums unrounded
        y = torch.mm(x, weight.T, out_dtype=out_dtype)
        return y if bias is None else y.add_(bias)
    return torch.nn.functional.linear(x, weight, bias).to(out_dtype)
