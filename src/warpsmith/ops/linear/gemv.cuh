// One block of the GEMV in a linear layer. A group of lanes owns a few outputs of one token and streams their rows,
// which are in flight before the previous kernel has produced x.
#pragma once

#include "ops/gemm/gemv.cuh"
#include "ops/linear/folded_router.cuh"
#include "ops/linear/stack.cuh"

using In = INPUT;  // of x
constexpr bool kNormed = NORMED;

// x, and the RMS norm that comes first if kNormed.
struct Input {
  const In* values;
  const float* norm_weight;
  float epsilon;
};

template <class Config, class Part>
WS_DEVICE void gemv_block(const Input& input, int token, const Matrix& matrix, int block, int rows_above,
                          const Epilogue& epilogue) {
  using Group = typename Config::Group;
  using Reader = typename Part::Reader;
  constexpr int kRows = Config::kRows;
  const int first_row = block * Config::kBlockRows + Group::index() * kRows;
  const int row = rows_above + first_row + Group::lane();
  const int index = token * Weight::kN + row;
  const bool stores = Group::lane() < kRows && first_row + Group::lane() < Part::kN;
  typename Config::template Input<In, Reader::kVec, kK, kNormed> x(input.values + token * kK, input.norm_weight);

  float acc[kRows] = {}, offset = 0.0f, base = 0.0f;
  gemv<Config, kK / Reader::kVec>(
      acc, x, [&](int vec) { return Rows<Reader, kRows>::template load<Part::kN>(matrix, 0, first_row, vec); },
      [&] {
        if (stores) offset = epilogue.bias.at(0, row);
        if (kStaticWeights) pdl_wait_and_launch();
        x.fetch();
        if (stores) base = epilogue.y.base(index);
        x.commit();
      });

  const float total = Group::sum(acc) * x.inverse_rms(input.epsilon);
  if (stores) epilogue.y.store(index, base, epilogue.scale, total + offset);
}

constexpr int kExperts = EXPERTS, kBlockExperts = BLOCK_EXPERTS;  // of a folded router, if there is one
constexpr int kRouterBlocks = ceil_div(kExperts, kBlockExperts);

// The first blocks of the grid belong to a folded router. Returns whether this was one of them.
template <int kThreads>
WS_DEVICE bool scored_experts(const FoldedRouter& router, const float* residual, const In* x) {
  if constexpr (kExperts > 0) {
    if (blockIdx.x < kRouterBlocks) {
      score_experts<In, kThreads, kBlockExperts, kExperts, Weight::kN, kK>(router, residual, x, blockIdx.x);
      return true;
    }
  }
  return false;
}
