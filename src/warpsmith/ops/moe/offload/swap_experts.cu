// Pairs of experts change places: their records, and their entries in the table.
//
// A thread owns a few pieces of both records, and reads them before it writes either. So no spare place is needed, the
// link carries both directions at once, and for other work in the stream an exchange is either whole or not begun.
#include "device.cuh"

using namespace ws;

constexpr int kThreads = THREADS, kDepth = DEPTH;

struct Records {
  char* first;
  int64 bytes;
  int64* offsets;  // as in store.cuh
};

// It has its own copy of the offsets, since other blocks change the table.
struct Swap {
  int64 expert[2], offset[2];
};

extern "C" __global__ void __launch_bounds__(kThreads) swap_experts(Records records, const Swap* swaps) {
  pdl_wait_and_launch();
  const Swap swap = swaps[blockIdx.y];
  const int pieces = records.bytes / sizeof(uint128), first = blockIdx.x * kThreads * kDepth + threadIdx.x;
  const auto piece = [&](int side, int i) {
    return reinterpret_cast<uint128*>(records.first + swap.offset[side]) + first + i * kThreads;
  };

  uint128 held[kDepth][2];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (first + i * kThreads < pieces) held[i][0] = *piece(0, i), held[i][1] = *piece(1, i);
  }
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (first + i * kThreads < pieces) *piece(0, i) = held[i][1], *piece(1, i) = held[i][0];
  }
  if (first == 0) records.offsets[swap.expert[0]] = swap.offset[1], records.offsets[swap.expert[1]] = swap.offset[0];
}
