// One pass where PyTorch makes four. A thread owns VALUES values, a block apart.
#include "warpsmith.h"

#ifndef BLOCK
#define BLOCK 128  // knob: 128, 256, 512
#endif
#ifndef VALUES
#define VALUES 1  // knob: 1, 2, 4, 8
#endif

__global__ void gated(const float* __restrict__ in, const float* __restrict__ gates, float* out, int64_t count) {
#pragma unroll
  for (int value = 0; value < VALUES; ++value) {
    const int64_t i = (int64_t{blockIdx.x} * VALUES + value) * BLOCK + threadIdx.x;
    if (i >= count) return;
    const float positive = fmaxf(in[i], 0);
    out[i] = positive * positive * gates[i] + in[i];
  }
}

void run(ws::Tensor x, ws::Tensor gate, ws::Tensor y, cudaStream_t stream) {
  const int64_t count = x.numel(), blocks = (count + BLOCK * VALUES - 1) / (BLOCK * VALUES);
  gated<<<blocks, BLOCK, 0, stream>>>(x.data<float>(), gate.data<float>(), y.data<float>(), count);
}
