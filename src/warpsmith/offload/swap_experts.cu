// Pairs of experts change places: their blobs, and their entries in the table.
//
// A thread owns a few 16-byte chunks of both blobs, and reads them before it writes either. So no spare place is
// needed, PCIe carries both directions at once, and for other work in the stream an exchange is either whole or not
// begun.
#include "device.cuh"

using namespace ws;

constexpr int kThreads = THREADS, kLoadsInFlight = LOADS_IN_FLIGHT;

struct Blobs {
  char* first;
  int64 bytes;
  int64* offsets;  // as in table.cuh
};

// It has its own copy of the offsets, since other blocks change the table.
struct Swap {
  int64 expert[2], offset[2];
};

extern "C" __global__ void __launch_bounds__(kThreads) swap_experts(Blobs blobs, const Swap* swaps) {
  pdl_wait_and_launch();
  const Swap swap = swaps[blockIdx.y];
  const int chunks = blobs.bytes / sizeof(uint128), first = blockIdx.x * kThreads * kLoadsInFlight + threadIdx.x;
  const auto chunk = [&](int side, int i) {
    return reinterpret_cast<uint128*>(blobs.first + swap.offset[side]) + first + i * kThreads;
  };

  uint128 held[kLoadsInFlight][2];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (first + i * kThreads < chunks) held[i][0] = *chunk(0, i), held[i][1] = *chunk(1, i);
  }
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (first + i * kThreads < chunks) *chunk(0, i) = held[i][1], *chunk(1, i) = held[i][0];
  }
  if (first == 0) blobs.offsets[swap.expert[0]] = swap.offset[1], blobs.offsets[swap.expert[1]] = swap.offset[0];
}
