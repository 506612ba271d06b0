# A program owns a row, and holds it in registers.
import torch
import triton
import triton.language as tl

WARPS = 8  # knob: 2, 4, 8, 16


@triton.jit
def rms_norm(x, weight, y, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * HIDDEN
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    values = tl.load(x + row + columns, mask=inside, other=0).to(tl.float32)
    gains = tl.load(weight + columns, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)
    tl.store(y + row + columns, (values * scale * gains).to(tl.bfloat16), mask=inside)


def run(x, norm_weight, eps):
    tokens, hidden = x.shape
    y = torch.empty_like(x)
    rms_norm[(tokens,)](x, norm_weight, y, eps, hidden, triton.next_power_of_2(hidden), num_warps=WARPS)
    return y
