// A block owns a row, and passes over it three times: for the mean, the variance and the result.
#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 64, 128, 256, 512
// Elements in each load.
#define VECTOR 2  // knob: 1, 2, 4
// Loads in flight for each thread.
#define UNROLL 2  // knob: 1, 2, 4, 8

constexpr int kUnroll = UNROLL;  // a pragma does not expand macros

struct alignas(VECTOR * sizeof(float)) Pack {
  float at[VECTOR];
};

__device__ float fast_rsqrt(float x) {
  float root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// Every thread gets the block's sum.
__device__ float block_sum(float value) {
  __shared__ float warps[THREADS / 32];
  for (int offset = 16; offset; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (const float part : warps) sum += part;
  return sum;
}

__global__ void __launch_bounds__(THREADS)
    layer_norm(const Pack* __restrict__ x, const Pack* __restrict__ weight, const Pack* __restrict__ bias, float eps,
               Pack* __restrict__ y, int packs) {
  const int64_t row = int64_t{blockIdx.x} * packs;
  float sum = 0, squares = 0;
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack in = x[row + i];
    for (const float value : in.at) sum += value;
  }
  const float mean = block_sum(sum) / (packs * VECTOR);
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack in = x[row + i];
    for (const float value : in.at) squares += (value - mean) * (value - mean);
  }
  const float scale = fast_rsqrt(block_sum(squares) / (packs * VECTOR) + eps);
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack in = x[row + i], gain = weight[i], shift = bias[i];
    Pack out;
    for (int j = 0; j < VECTOR; ++j) out.at[j] = (in.at[j] - mean) * scale * gain.at[j] + shift.at[j];
    y[row + i] = out;
  }
}

void run(ws::Tensor x, ws::Tensor norm_weight, ws::Tensor norm_bias, float eps, ws::Tensor y, cudaStream_t stream) {
  if (x.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  layer_norm<<<x.size(0), THREADS, 0, stream>>>(x.data<Pack>(), norm_weight.data<Pack>(), norm_bias.data<Pack>(), eps,
                                                y.data<Pack>(), x.size(1) / VECTOR);
}
