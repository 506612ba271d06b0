// Keeps one arithmetic unit busy and does as little else as it can: its rate is that unit's ceiling.
// A thread owns a few independent chains of one instruction, and writes their sum, so that no step can be optimised
// away and a test can tell that each was made.
#include "device.cuh"

using namespace ws;

constexpr bool kSpecial = SPECIAL;  // x -> 2^-x on the special-function unit; otherwise x -> scale * x + scale
constexpr int kChains = CHAINS;     // enough to cover the instruction's latency
constexpr int kSteps = STEPS;       // of each chain in a round, beside which the loop's own instructions are nothing

extern "C" __global__ void arithmetic(float scale, int rounds, float* sums) {
  pdl_wait_and_launch();

  float chains[kChains];
#pragma unroll
  for (int i = 0; i < kChains; ++i) chains[i] = i + lane_index();  // unlike between lanes, or one could do for all

  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (float& x : chains) x = kSpecial ? fast_exp2(-x) : fmaf(x, scale, scale);
    }
  }

  float sum = 0.0f;
#pragma unroll
  for (const float x : chains) sum += x;
  sums[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}
