// A block owns a row. It adds twice, from the cache, since the norm needs the sum before it is rounded.
#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 64, 128, 256, 512
// Elements in each load.
#define VECTOR 4  // knob: 2, 4, 8
// Loads in flight for each thread.
#define UNROLL 2  // knob: 1, 2, 4, 8

constexpr int kUnroll = UNROLL;  // a pragma does not expand macros

struct alignas(VECTOR * sizeof(ws::bfloat16)) Pack {
  ws::bfloat16 at[VECTOR];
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
    add_and_norm(const Pack* __restrict__ x, const Pack* __restrict__ residual, const Pack* __restrict__ weight,
                 float eps, Pack* __restrict__ y, Pack* __restrict__ total, int packs) {
  const int64_t row = int64_t{blockIdx.x} * packs;
  float squares = 0;
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack a = x[row + i], b = residual[row + i];
    Pack sum;
    for (int j = 0; j < VECTOR; ++j) {
      const float value = float(a.at[j]) + float(b.at[j]);
      sum.at[j] = value;
      squares += value * value;
    }
    total[row + i] = sum;
  }
  const float scale = fast_rsqrt(block_sum(squares) / (packs * VECTOR) + eps);
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack a = x[row + i], b = residual[row + i], gain = weight[i];
    Pack out;
    for (int j = 0; j < VECTOR; ++j) out.at[j] = (float(a.at[j]) + float(b.at[j])) * scale * float(gain.at[j]);
    y[row + i] = out;
  }
}

void run(ws::Tensor x, ws::Tensor residual, ws::Tensor norm_weight, float eps, ws::Tensor y, ws::Tensor total,
         cudaStream_t stream) {
  if (x.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  add_and_norm<<<x.size(0), THREADS, 0, stream>>>(x.data<Pack>(), residual.data<Pack>(), norm_weight.data<Pack>(), eps,
                                                  y.data<Pack>(), total.data<Pack>(), x.size(1) / VECTOR);
}
