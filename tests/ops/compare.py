"""Comparison with exact results, row by row, so that one wrong row cannot hide among many right ones."""

import torch

# Rounding to a type moves a row by at most this much, relative to its length; on average, by under half of it.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-17}


def row_errors(actual, exact):
    assert actual.shape == exact.shape
    actual, exact = actual.cpu().double(), exact.cpu().double()
    return (actual - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)


def assert_rows_close(actual, exact, roundings=1, dtype=None):
    errors = row_errors(actual, exact)
    assert errors.max() <= roundings * ROUNDING[dtype or actual.dtype], errors


def normal(*shape, deviation=1.0, dtype=torch.bfloat16, device="cpu", seed=0):
    generator = torch.Generator(device).manual_seed(seed + sum(shape))
    return torch.empty(shape, dtype=dtype, device=device).normal_(0, deviation, generator=generator)


def misaligned(tensor):
    """The same values, one element into a buffer."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def exact_norm(x, norm):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight.double()
