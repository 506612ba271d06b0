// A thread owns one vector of one bag's output, and sums it over the bag's rows in FP32.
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

__global__ void __launch_bounds__(THREADS)
    embedding_bag(const Pack* __restrict__ table, const int32_t* __restrict__ ids, Pack* __restrict__ y, int64_t count,
                  int packs, int members) {
  const int64_t i = int64_t{blockIdx.x} * THREADS + threadIdx.x, first = i / packs * members;
  if (i >= count) return;
  float sums[VECTOR] = {};
#pragma unroll kUnroll
  for (int member = 0; member < members; ++member) {
    const Pack in = table[int64_t{ids[first + member]} * packs + i % packs];
    for (int j = 0; j < VECTOR; ++j) sums[j] += float(in.at[j]);
  }
  Pack out;
  for (int j = 0; j < VECTOR; ++j) out.at[j] = sums[j];
  y[i] = out;
}

void run(ws::Tensor table, ws::Tensor ids, ws::Tensor y, cudaStream_t stream) {
  if (y.size(1) % VECTOR) throw std::invalid_argument("a row should be whole vectors");
  const int64_t count = y.numel() / VECTOR;
  embedding_bag<<<(count + THREADS - 1) / THREADS, THREADS, 0, stream>>>(
      table.data<Pack>(), ids.data<int32_t>(), y.data<Pack>(), count, y.size(1) / VECTOR, ids.size(1));
}
