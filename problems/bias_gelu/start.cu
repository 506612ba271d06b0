// A block owns a stretch of one row. Since (1 + tanh u) / 2 = 1 / (1 + exp -2u), an element costs one exponential.
#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 64, 128, 256, 512
// Elements in each load.
#define VECTOR 2  // knob: 1, 2, 4
// Vectors for each thread.
#define EACH 1  // knob: 1, 2, 4

constexpr float kSlope = 1.5957691f, kCubic = 0.044715f;  // the slope is 2 sqrt(2 / pi)

struct alignas(VECTOR * sizeof(float)) Pack {
  float at[VECTOR];
};

__device__ float fast_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

__global__ void __launch_bounds__(THREADS)
    bias_gelu(const Pack* __restrict__ x, const Pack* __restrict__ bias, Pack* __restrict__ y, int packs) {
  const int64_t row = int64_t{blockIdx.x} * packs;
#pragma unroll
  for (int step = 0; step < EACH; ++step) {
    const int i = (blockIdx.y * EACH + step) * THREADS + threadIdx.x;
    if (i >= packs) return;
    const Pack in = x[row + i], shift = bias[i];
    Pack out;
    for (int j = 0; j < VECTOR; ++j) {
      const float value = in.at[j] + shift.at[j];
      out.at[j] = __fdividef(value, 1 + fast_exp(-kSlope * value * (1 + kCubic * value * value)));
    }
    y[row + i] = out;
  }
}

void run(ws::Tensor x, ws::Tensor bias, ws::Tensor y, cudaStream_t stream) {
  if (x.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  const int packs = x.size(1) / VECTOR;
  const dim3 grid(x.size(0), (packs + THREADS * EACH - 1) / (THREADS * EACH));
  bias_gelu<<<grid, THREADS, 0, stream>>>(x.data<Pack>(), bias.data<Pack>(), y.data<Pack>(), packs);
}
