// A warp owns a row. It reads it twice, 16 bytes a lane, the second time from the cache.
#include "warpsmith.h"

// Warps in a block.
#define WARPS 4  // knob: 1, 2, 4, 8

struct alignas(16) Pack {
  ws::bfloat16 at[8];
};

__device__ float warp_sum(float value) {
  for (int offset = 16; offset; offset /= 2) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(offset));
    value += other;
  }
  return value;
}

__global__ void rms_norm(const Pack* __restrict__ x, const Pack* __restrict__ weight, float eps, Pack* __restrict__ y,
                         int tokens, int packs) {
  const int64_t token = blockIdx.x * WARPS + threadIdx.x / 32;
  if (token >= tokens) return;
  float squares = 0;
  for (int i = threadIdx.x % 32; i < packs; i += 32) {
    const Pack in = x[token * packs + i];
    for (const float value : in.at) squares += value * value;
  }
  const float scale = rsqrtf(warp_sum(squares) / (8 * packs) + eps);
  for (int i = threadIdx.x % 32; i < packs; i += 32) {
    const Pack in = x[token * packs + i], gain = weight[i];
    Pack out;
    for (int j = 0; j < 8; ++j) out.at[j] = float(in.at[j]) * scale * float(gain.at[j]);
    y[token * packs + i] = out;
  }
}

void run(ws::Tensor x, ws::Tensor norm_weight, float eps, ws::Tensor y, cudaStream_t stream) {
  const int tokens = x.size(0), packs = x.size(1) / 8;
  rms_norm<<<(tokens + WARPS - 1) / WARPS, 32 * WARPS, 0, stream>>>(x.data<Pack>(), norm_weight.data<Pack>(), eps,
                                                                    y.data<Pack>(), tokens, packs);
}
