"""The dense product in plain PyTorch."""

import threading

import torch
from torch import Tensor

from warpsmith.formats import Weight, plain
from warpsmith.ops.checks import without_autocast

EXPANDED_WEIGHTS = 1 << 25  # of a weight that is quantised, or narrower than x, at one time

# oneDNN's switch is the whole process's: without this, a second thread would restore the first one's "off".
_onednn_switch = threading.Lock()


@without_autocast
def reference(x: Tensor, parts: tuple[Weight, ...], bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """x times the rows of each part in turn."""
    results = []
    for part in parts:
        if isinstance(part, Tensor) and part.dtype == x.dtype:
            results.append(product(x, part, out_dtype))
        else:
            rows = max(1, EXPANDED_WEIGHTS // part.shape[1])
            for start in range(0, part.shape[0], rows):
                results.append(product(x, plain(part[start : start + rows], x.dtype).to(x.dtype), out_dtype))
    y = results[0] if len(results) == 1 else torch.cat(results, 1)
    return y if bias is None else y.add_(bias)


def product(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    if x.is_cuda and out_dtype != x.dtype:  # only there can PyTorch hand over its sums unrounded
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    if x.is_cuda or len(x) != 1:
        return torch.mm(x, weight.T).to(out_dtype)
    # oneDNN takes four times as long as PyTorch's own loop over one row of BF16.
    with _onednn_switch:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return torch.mv(weight, x[0]).to(out_dtype)[None]
        finally:
            torch._C._set_mkldnn_enabled(enabled)
