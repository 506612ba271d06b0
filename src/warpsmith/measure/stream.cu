// Reads a buffer once and does as little else as it can: its rate is the ceiling of every other kernel.
// A block owns every gridDim-th tile. A warp writes the sum of the words that it read, so that no load can be
// optimised away and a test can tell that each was made.
#include "device.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kLoads = LOADS;  // in flight from each thread; a tile is kThreads * kLoads loads

extern "C" __global__ void __launch_bounds__(kThreads) stream(const uint128* data, int tiles, uint32* sums) {
  pdl_wait_and_launch();

  uint32 sum = 0;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const uint128* first = data + static_cast<int64>(tile) * kThreads * kLoads + threadIdx.x;
    uint128 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = load_streaming(first + i * kThreads);
#pragma unroll
    for (const uint128& words : loaded) sum += words.word[0] + words.word[1] + words.word[2] + words.word[3];
  }

  sum = warp_running_sum(sum);
  if (lane_index() == kWarp - 1) sums[blockIdx.x * (kThreads / kWarp) + warp_index()] = sum;
}
