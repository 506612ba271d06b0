# A warp owns a row. It reads it twice, a vector at a time, the second time from the cache.
import functools

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from cutlass.cute.typing import AddressSpace

WARPS = 4  # knob: 1, 2, 4, 8
VECTOR = 8  # knob: 2, 4, 8


@cute.kernel
def rms_norm(x: cute.Tensor, weight: cute.Tensor, y: cute.Tensor, eps: cutlass.Float32):
    lane, warp, _ = cute.arch.thread_idx()
    block, _, _ = cute.arch.block_idx()
    token = block * WARPS + warp
    if token < x.shape[3]:
        squares = cutlass.Float32(0)
        for step in cutlass.range(x.shape[2], unroll=4):
            values = x[None, lane, step, token].load().to(cutlass.Float32)
            squares += (values * values).reduce(cute.ReductionOp.ADD, 0.0, 0)
        for level in cutlass.range_constexpr(5):
            squares += cute.arch.shuffle_sync_bfly(squares, 1 << level)
        scale = cute.math.rsqrt(squares / cute.size(weight) + eps, fastmath=True)
        for step in cutlass.range(x.shape[2], unroll=4):
            values = x[None, lane, step, token].load().to(cutlass.Float32)
            gains = weight[None, lane, step].load().to(cutlass.Float32)
            y[None, lane, step, token].store((values * scale * gains).to(cutlass.BFloat16))


@cute.jit
def launch(
    x: cute.Pointer,
    weight: cute.Pointer,
    y: cute.Pointer,
    eps: cutlass.Float32,
    stream: CUstream,
    tokens: cutlass.Constexpr,
    hidden: cutlass.Constexpr,
):
    row = (VECTOR, 32, hidden // (32 * VECTOR))  # element, lane, step: the first mode varies fastest
    rows = cute.make_layout((*row, tokens))
    rms_norm(
        cute.make_tensor(x, rows), cute.make_tensor(weight, cute.make_layout(row)), cute.make_tensor(y, rows), eps
    ).launch(grid=((tokens + WARPS - 1) // WARPS, 1, 1), block=(32, WARPS, 1), stream=stream)


def pointer(address):
    return make_ptr(cutlass.BFloat16, address, AddressSpace.gmem, assumed_align=16)


@functools.cache
def compiled(tokens, hidden):
    return cute.compile(launch, pointer(0), pointer(0), pointer(0), cutlass.Float32(0), CUstream(0), tokens, hidden)


def run(x, norm_weight, eps):
    y = torch.empty_like(x)
    pointers = [pointer(tensor.data_ptr()) for tensor in (x, norm_weight, y)]
    compiled(*x.shape)(*pointers, cutlass.Float32(eps), CUstream(torch.cuda.current_stream().cuda_stream))
    return y
