// The MoE layer's second half by the skinny GEMM:
//
//   y[token][h] = sum over slots of weight * (down_h . intermediate[assignment] + bias_h)
//
// A block owns a few outputs of every token, and its warps share out the experts. Where those are few, several warps
// split each one's K. The experts' outputs stay in shared memory until the block sums each token's slots in order, so
// there is neither a combining launch nor an atomic sum.
#include "ops/moe/skinny.cuh"

using Config = SkinnyConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, TOKEN_TILES, PREFETCH_NEXT>;
constexpr int kRows = Config::kRows, kRowTiles = Config::kRowTiles, kSplits = Config::kWarpsPerRow;

using Reader = READER;
using Out = OUTPUT;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    skinny_down(const Element* intermediate, int tokens, GivenRoutes routes, Projection down, Output<Out> y,
                float scale, ExpertTable table) {
  __shared__ Groups<Config> groups;
  const auto expert_out = static_cast<float (*)[kSplits][kRows]>(dynamic_shared());  // for each assignment
  const int first_row = blockIdx.x * kRows;
  const Located downs{down, table};
  groups.build(routes, tokens * kTopK);
  groups.multiply<kIntermediate, kSplits>(
      shuffle(warp_index(), 0), Config::kWarps, [&](int split) { return Part{first_row, split}; },
      [&](int expert, int row, int vec) {
        return Rows<Reader, kRowTiles>::load<kHidden, kMmaRows>(downs.of(expert).weight, expert, row, vec);
      },
      [] { pdl_wait_and_launch(); }, [&](int assignment) { return intermediate + assignment * kIntermediate; },
      [&](const Pass& pass, int assignment, const float (&acc)[kRowTiles]) {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile)
          expert_out[assignment][pass.split][tile * kMmaRows + acc_row()] = acc[tile];
      });
  sync_block();

#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * kRows; i += Config::kThreads) {
    const int token = i / kRows, row = first_row + i % kRows;
    if (row >= kHidden) continue;
    const float base = y.base(token * kHidden + row);
    float total = 0.0f;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const int assignment = token * kTopK + slot, expert = routes.expert(assignment);
      const float weight = routes.weight(assignment);
      float result = down.bias.at(ws::max(expert, 0), row);
#pragma unroll
      for (int split = 0; split < kSplits; ++split) result += expert_out[assignment][split][i % kRows];
      total = expert == kNoExpert ? total : fmaf(weight, result, total);
    }
    y.store(token * kHidden + row, base, scale, total);
  }
}
