// Each expert once, first half: inner[pair][i] = activate(gate_i . x, up_i . x).
//
// A warp owns a few inner values of one expert, for all the tokens that chose it. The grid is persistent, and
// a block's warps take neighbouring rows of one expert, so that they share its tokens' activations in L1.
#include "ops/moe/groups.cuh"

using GateReader = GATE_READER;
using UpReader = UP_READER;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kTiles = kRows / kTileRows;
constexpr int kSlabs = kInner / kRows;
static_assert(kTeam == 1 && kInner % kRows == 0);

extern "C" __global__ void __launch_bounds__(kThreads)
    tile_gate_up(const Element* x, int tokens, Routes routes, Projection gate, Projection up, float alpha, float limit,
                 Element* inner) {
  __shared__ Groups groups;
  wait_for_inputs();
  groups.build(routes, tokens * kTopK);

  for (int item = blockIdx.x * kWarps + warp_index(); item < groups.count * kSlabs; item += gridDim.x * kWarps) {
    const int first_row = item % kSlabs * kRows;
    groups.each_pass(item / kSlabs, [&](int expert, const uint16* pairs, int size) {
      TileProduct<Element, kHidden, 2 * kTiles> product{size};
      product.add<1, kDepth>(
          0,
          [&](int run) {
            return load_gate_up<GateReader, UpReader, kTiles, kTileRows>(gate, up, expert, first_row + loaded_row(),
                                                                         run);
          },
          [&](int i) { return x + pairs[i] / kTopK * kHidden; }, [] {});
      product.each([&](int i, const float (&sums)[2 * kTiles]) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const int row = first_row + tile * kTileRows + summed_row();
          inner[pairs[i] * kInner + row] = from_float<Element>(activate<kActivation>(
              sums[tile] + gate.bias.at(expert, row), sums[kTiles + tile] + up.bias.at(expert, row), alpha, limit));
        }
      });
    });
  }
}
