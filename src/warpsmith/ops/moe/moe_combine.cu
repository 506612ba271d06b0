// y[token][h] = residual + scale * sum over slots of weight * (expert_out[assignment][h] + bias_h).
//
// A thread owns a few outputs of one token. It adds the slots in order, so it gives the same bits every time, which
// atomic sums would not.
#include "ops/moe/common.cuh"

using Out = OUTPUT;
using ExpertOutput = EXPERT_OUTPUT;
constexpr bool kWeighted = WEIGHTED;  // whether the experts' outputs have their weight and bias already

constexpr int kThreads = THREADS;
constexpr int kPerThread = 8;  // consecutive outputs

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_combine(const ExpertOutput* expert_out, GivenRoutes routes, Projection down, Output<Out> y, float scale) {
  const int token = blockIdx.x, first = (blockIdx.y * kThreads + threadIdx.x) * kPerThread;
  pdl_wait_and_launch();
  if (first >= kHidden) return;

  using Floats = Vector<float, kPerThread>;
  const int64 index = int64{token} * kHidden + first;
  const Floats base = y.residual ? Floats::load(y.residual + index) : Floats{};
  float totals[kPerThread] = {};
#pragma unroll 8
  for (int slot = 0; slot < kTopK; ++slot) {  // with no branch, so that the loads are in flight together
    const int assignment = token * kTopK + slot, expert = routes.expert(assignment);
    const auto output = Vector<ExpertOutput, kPerThread>::load(expert_out + int64{assignment} * kHidden + first);
    const float weight = kWeighted ? 1.0f : routes.weight(assignment);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float term = kWeighted ? output[i] : output[i] + down.bias.at(ws::max(expert, 0), first + i);
      totals[i] = expert == kNoExpert ? totals[i] : fmaf(weight, term, totals[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) totals[i] = fmaf(scale, totals[i], base[i]);
  Vector<Out, kPerThread>::of(totals).store(y.values + index);
}
