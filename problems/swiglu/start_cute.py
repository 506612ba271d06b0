# A block owns a stretch of one row, and a thread one vector of it.
import functools

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from cutlass.cute.typing import AddressSpace

THREADS = 128  # knob: 64, 128, 256, 512
VECTOR = 4  # knob: 2, 4, 8

LOG2_E = 1.44269504


@cute.kernel
def swiglu(x: cute.Tensor, y: cute.Tensor):
    thread, _, _ = cute.arch.thread_idx()
    token, stretch, _ = cute.arch.block_idx()
    vector = stretch * THREADS + thread
    if vector < y.shape[1]:
        gate = x[None, vector, 0, token].load().to(cutlass.Float32)
        up = x[None, vector, 1, token].load().to(cutlass.Float32)
        silu = gate / (cute.math.exp2(gate * -LOG2_E, fastmath=True) + 1.0)
        y[None, vector, token].store((silu * up).to(cutlass.BFloat16))


@cute.jit
def launch(x: cute.Pointer, y: cute.Pointer, stream: CUstream, tokens: cutlass.Constexpr, vectors: cutlass.Constexpr):
    swiglu(
        cute.make_tensor(x, cute.make_layout((VECTOR, vectors, 2, tokens))),
        cute.make_tensor(y, cute.make_layout((VECTOR, vectors, tokens))),
    ).launch(grid=(tokens, (vectors + THREADS - 1) // THREADS, 1), block=(THREADS, 1, 1), stream=stream)


def pointer(address):
    return make_ptr(cutlass.BFloat16, address, AddressSpace.gmem, assumed_align=16)


@functools.cache
def compiled(tokens, inner):
    return cute.compile(launch, pointer(0), pointer(0), CUstream(0), tokens, inner // VECTOR)


def run(x):
    y = x.new_empty(x.shape[0], x.shape[1] // 2)
    compiled(*y.shape)(pointer(x.data_ptr()), pointer(y.data_ptr()), CUstream(torch.cuda.current_stream().cuda_stream))
    return y
