// A block owns a row, and reads it once.
#include <cfloat>

#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 128, 256, 512, 1024
// Elements in each load.
#define VECTOR 4  // knob: 2, 4, 8
// Loads in flight for each thread.
#define UNROLL 2  // knob: 1, 2, 4, 8

constexpr int kUnroll = UNROLL;  // a pragma does not expand macros

struct alignas(VECTOR * sizeof(ws::bfloat16)) Pack {
  ws::bfloat16 at[VECTOR];
};

__device__ float fast_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

// A sum of exponentials, kept relative to the largest exponent so that it cannot overflow.
struct Total {
  float largest, sum;
};

__device__ Total merge(Total a, Total b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * fast_exp(a.largest - largest) + b.sum * fast_exp(b.largest - largest)};
}

// Every thread gets the row's total.
__device__ Total row_total(const Pack* row, int packs) {
  __shared__ Total warps[THREADS / 32];
  Total total = {-FLT_MAX, 0};
#pragma unroll kUnroll
  for (int i = threadIdx.x; i < packs; i += THREADS) {
    const Pack in = row[i];
    Total part = {-FLT_MAX, 0};
    for (const float value : in.at) part.largest = fmaxf(part.largest, value);
    for (const float value : in.at) part.sum += fast_exp(value - part.largest);
    total = merge(total, part);
  }
  for (int offset = 16; offset; offset /= 2) {
    total = merge(total, {__shfl_xor_sync(~0u, total.largest, offset), __shfl_xor_sync(~0u, total.sum, offset)});
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
  __syncthreads();
  total = warps[0];
  for (int warp = 1; warp < THREADS / 32; ++warp) total = merge(total, warps[warp]);
  return total;
}

__global__ void __launch_bounds__(THREADS)
    cross_entropy(const Pack* logits, const int32_t* labels, float* loss, int packs) {
  const Pack* row = logits + int64_t{blockIdx.x} * packs;
  const int label = labels[blockIdx.x];
  const Total total = row_total(row, packs);
  if (threadIdx.x == 0)
    loss[blockIdx.x] = total.largest + logf(total.sum) - float(row[label / VECTOR].at[label % VECTOR]);
}

void run(ws::Tensor logits, ws::Tensor labels, ws::Tensor loss, cudaStream_t stream) {
  if (logits.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  cross_entropy<<<logits.size(0), THREADS, 0, stream>>>(logits.data<Pack>(), labels.data<int32_t>(), loss.data<float>(),
                                                        logits.size(1) / VECTOR);
}
