// The MoE layer's first half by the skinny GEMM: intermediate[assignment][i] = activate(gate_i . x, up_i . x).
//
// A warp owns a few intermediate values of one expert, for all the tokens that chose it. The grid is persistent, and a
// block's warps take neighbouring rows of one expert, so that they share its tokens' activations in L1.
#include "ops/moe/skinny.cuh"

using Config = SkinnyConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, TOKEN_TILES, PREFETCH_NEXT>;
constexpr int kRows = Config::kRows, kRowTiles = Config::kRowTiles, kSplits = Config::kWarpsPerRow;

using GateReader = GATE_READER;
using UpReader = UP_READER;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kRowBlocks = kIntermediate / kRows;
static_assert(kSplits == 1 && kIntermediate % kRows == 0);

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    skinny_gate_up(const Element* x, int tokens, GivenRoutes routes, Projection gate, Projection up, float alpha,
                   float limit, Element* intermediate, ExpertTable table) {
  __shared__ Groups<Config> groups;
  pdl_wait_and_launch();
  groups.build(routes, tokens * kTopK);
  if (kOffloaded && blockIdx.x == 0) {
    for (int i = threadIdx.x; i < groups.count; i += Config::kThreads) table.count(groups.group[i].expert);
  }

  const Located gates{gate, table}, ups{up, table};
  groups.multiply<kHidden, kRowBlocks>(
      blockIdx.x * Config::kWarps + shuffle(warp_index(), 0), gridDim.x * Config::kWarps,
      [](int row_block) { return Part{row_block * kRows, 0}; },
      [&](int expert, int row, int vec) {
        return load_gate_up<GateReader, UpReader, kRowTiles, kMmaRows>(gates.of(expert), ups.of(expert), expert, row,
                                                                       vec);
      },
      [] {}, [&](uint32 assignment) { return x + assignment / kTopK * kHidden; },
      [&](const Pass& pass, int assignment, const float (&acc)[2 * kRowTiles]) {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          const int row = pass.first_row + tile * kMmaRows + acc_row();
          intermediate[assignment * kIntermediate + row] = from_float<Element>(
              activate<kActivation>(acc[tile] + gate.bias.at(pass.expert, row),
                                    acc[kRowTiles + tile] + up.bias.at(pass.expert, row), alpha, limit));
        }
      });
}
