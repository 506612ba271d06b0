// A thread owns a few 32-bit words of eight weights each, and writes 16 bytes for each word.
#include "warpsmith.h"

// Threads in a block.
#define THREADS 256  // knob: 64, 128, 256, 512
// Words for each thread.
#define EACH 1  // knob: 1, 2, 4, 8

constexpr int kGroupWords = 128 / 8;

struct alignas(16) Pack {
  ws::bfloat16 at[8];
};

__device__ int signed_nibble(uint32_t word, int place) {
  int value;
  asm("bfe.s32 %0, %1, %2, 4;" : "=r"(value) : "r"(word), "r"(4 * place));
  return value;
}

__global__ void __launch_bounds__(THREADS)
    dequantize(const uint32_t* __restrict__ words, const ws::bfloat16* __restrict__ scales, Pack* __restrict__ y,
               int64_t count) {
#pragma unroll
  for (int step = 0; step < EACH; ++step) {
    const int64_t i = (int64_t{blockIdx.x} * EACH + step) * THREADS + threadIdx.x;
    if (i >= count) return;
    const uint32_t word = words[i];
    const float scale = scales[i / kGroupWords];
    Pack out;
    for (int j = 0; j < 8; ++j) out.at[j] = signed_nibble(word, j) * scale;
    y[i] = out;
  }
}

void run(ws::Tensor packed, ws::Tensor scales, ws::Tensor y, cudaStream_t stream) {
  const int64_t count = y.numel() / 8, blocks = (count + THREADS * EACH - 1) / (THREADS * EACH);
  dequantize<<<blocks, THREADS, 0, stream>>>(packed.data<uint32_t>(), scales.data<ws::bfloat16>(), y.data<Pack>(),
                                             count);
}
