// The extra blocks of an output projection that score the experts for its result, as `folded_router.py` explains. A
// block owns a few experts. It sums the residual's part, and loads its rows, while attention still runs.
#pragma once

#include "ops/gemm/weight_rows.cuh"
#include "ops/thread_group.cuh"

namespace ws {

struct FoldedRouter {
  const float* of_residual;
  const void* of_input;
  float* scores;
};

template <class In, int kThreads, int kBlockExperts, int kExperts, int kHidden, int kK>
WS_DEVICE void score_experts(const FoldedRouter& router, const float* residual, const In* x, int block) {
  using Block = ThreadGroup<kThreads, kThreads>;
  constexpr int kVec = 8, kSteps = ceil_div(kK, kVec * kThreads);
  const int first = block * kBlockExperts;
  const auto place = [](int step) { return step * kThreads + Block::lane(); };
  float acc[kBlockExperts] = {};
  const auto add = [&](const auto& rows, const auto& input) {
    Activations<kVec> values;
#pragma unroll
    for (int i = 0; i < kVec; ++i) values.value[i] = input[i];
    rows.each([&](int row, const auto& weights) { acc[row] += weights.dot(values); });
  };

  Rows<Dense<In>, kBlockExperts> held[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    held[step] = held[step].template load<kExperts>({router.of_input, nullptr, 0, kK}, 0, first,
                                                    ws::min(place(step), kK / kVec - 1));
  }
#pragma unroll 1
  for (int vec = Block::lane(); vec < kHidden / kVec; vec += kThreads) {
    add(Rows<Dense<float>, kBlockExperts>::template load<kExperts>({router.of_residual, nullptr, 0, kHidden}, 0, first,
                                                                   vec),
        Vector<float, kVec>::load(residual + vec * kVec));
  }
  pdl_wait_and_launch();

  Vector<In, kVec> vecs[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (place(step) < kK / kVec) vecs[step] = vecs[step].load(x + place(step) * kVec);
  }
  keep_loads_above();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) add(held[step], vecs[step]);
  const float score = Block::sum(acc);
  if (Block::lane() < kBlockExperts && first + Block::lane() < kExperts) router.scores[first + Block::lane()] = score;
}

}  // namespace ws
