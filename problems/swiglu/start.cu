// A block owns a stretch of one row, and a thread a few vectors of it.
#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 64, 128, 256, 512
// Elements in each load.
#define VECTOR 4  // knob: 2, 4, 8
// Vectors for each thread.
#define EACH 1  // knob: 1, 2, 4

struct alignas(VECTOR * sizeof(ws::bfloat16)) Pack {
  ws::bfloat16 at[VECTOR];
};

__device__ float fast_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

__global__ void __launch_bounds__(THREADS) swiglu(const Pack* __restrict__ x, Pack* __restrict__ y, int packs) {
  const int64_t row = int64_t{blockIdx.x} * packs;
#pragma unroll
  for (int step = 0; step < EACH; ++step) {
    const int i = (blockIdx.y * EACH + step) * THREADS + threadIdx.x;
    if (i >= packs) return;
    const Pack gates = x[2 * row + i], ups = x[2 * row + packs + i];
    Pack out;
    for (int j = 0; j < VECTOR; ++j) {
      const float gate = gates.at[j];
      out.at[j] = __fdividef(gate, 1 + fast_exp(-gate)) * float(ups.at[j]);
    }
    y[row + i] = out;
  }
}

void run(ws::Tensor x, ws::Tensor y, cudaStream_t stream) {
  if (y.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  const int packs = y.size(1) / VECTOR;
  const dim3 grid(y.size(0), (packs + THREADS * EACH - 1) / (THREADS * EACH));
  swiglu<<<grid, THREADS, 0, stream>>>(x.data<Pack>(), y.data<Pack>(), packs);
}
