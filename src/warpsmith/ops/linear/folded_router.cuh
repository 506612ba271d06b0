// Further blocks of an output projection, which score the experts for its result; `folded_router.py` says how. A block
// owns a few experts. Their part from the residual is summed, and their rows are loaded, while attention still runs.
#pragma once

#include "ops/rows.cuh"
#include "ops/team.cuh"

namespace ws {

struct FoldedRouter {
  const float* of_residual;
  const void* of_input;
  float* scores;
};

template <class In, int kThreads, int kBlockExperts, int kExperts, int kHidden, int kWidth>
WS_DEVICE void score_experts(const FoldedRouter& router, const float* residual, const In* x, int block) {
  using Block = Team<kThreads, kThreads>;
  constexpr int kRun = 8, kSteps = ceil_div(kWidth, kRun * kThreads);
  const int first = block * kBlockExperts;
  const auto place = [](int step) { return step * kThreads + Block::lane(); };
  float sums[kBlockExperts] = {};
  const auto add = [&](const auto& rows, const auto& run) {
    Activations<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values.value[i] = run[i];
    rows.each([&](int row, const auto& weights) { sums[row] += weights.dot(values); });
  };

  Rows<Dense<In>, kBlockExperts> held[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    held[step] = held[step].template load<kExperts>({router.of_input, nullptr, 0, kWidth}, 0, first,
                                                    ws::min(place(step), kWidth / kRun - 1));
  }
#pragma unroll 1
  for (int run = Block::lane(); run < kHidden / kRun; run += kThreads) {
    add(Rows<Dense<float>, kBlockExperts>::template load<kExperts>({router.of_residual, nullptr, 0, kHidden}, 0, first,
                                                                   run),
        Vector<float, kRun>::load(residual + run * kRun));
  }
  pdl_wait_and_launch();

  Vector<In, kRun> runs[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (place(step) < kWidth / kRun) runs[step] = runs[step].load(x + place(step) * kRun);
  }
  keep_loads_above();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) add(held[step], runs[step]);
  const float score = Block::sum(sums);
  if (Block::lane() < kBlockExperts && first + Block::lane() < kExperts) router.scores[first + Block::lane()] = score;
}

}  // namespace ws
