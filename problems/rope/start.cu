// A block owns some of one token's heads. A thread turns a vector from a head's first half with its twin in the second.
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

struct alignas(VECTOR * sizeof(float)) Angles {
  float at[VECTOR];
};

// A token has `packs` pairs of vectors, and a head has `half`.
__global__ void __launch_bounds__(THREADS)
    rope(const Pack* __restrict__ x, const Angles* __restrict__ cosines, const Angles* __restrict__ sines,
         Pack* __restrict__ y, int packs, int half) {
  const int64_t token = blockIdx.x;
#pragma unroll
  for (int step = 0; step < EACH; ++step) {
    const int i = (blockIdx.y * EACH + step) * THREADS + threadIdx.x;
    if (i >= packs) return;
    const int64_t first = 2 * token * packs + i / half * 2 * half + i % half, angle = token * half + i % half;
    const Angles cosine = cosines[angle], sine = sines[angle];
    Pack low = x[first], high = x[first + half];
    for (int j = 0; j < VECTOR; ++j) {
      const float a = low.at[j], b = high.at[j];
      low.at[j] = a * cosine.at[j] - b * sine.at[j];
      high.at[j] = b * cosine.at[j] + a * sine.at[j];
    }
    y[first] = low;
    y[first + half] = high;
  }
}

void run(ws::Tensor x, ws::Tensor cosines, ws::Tensor sines, ws::Tensor y, cudaStream_t stream) {
  if (cosines.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  const int half = cosines.size(1) / VECTOR, packs = x.size(1) * half;
  const dim3 grid(x.size(0), (packs + THREADS * EACH - 1) / (THREADS * EACH));
  rope<<<grid, THREADS, 0, stream>>>(x.data<Pack>(), cosines.data<Angles>(), sines.data<Angles>(), y.data<Pack>(),
                                     packs, half);
}
