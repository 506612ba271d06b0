"""When a public function has to go through PyTorch's custom-op boundary, which costs about 60 µs."""

import torch


def needs_custom_op(*tensors: torch.Tensor | None) -> bool:
    """True while compiling, and where autograd would otherwise lose track of a result without a word."""
    return torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    )
