// The smallest useful kernel, for `warpsmith doctor` to prove that compiling and launching work.
// A warp owns 32 consecutive values and writes their sum.
#include "device.cuh"

using namespace ws;

extern "C" __global__ void __launch_bounds__(kWarp) probe(const float* values, float* sums) {
  pdl_wait_and_launch();
  const float sum = warp_sum(values[blockIdx.x * kWarp + lane_index()]);
  if (lane_index() == 0) sums[blockIdx.x] = sum;
}
