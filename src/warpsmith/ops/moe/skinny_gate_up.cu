// Each expert once, first half: inner[pair][i] = activate(gate_i . x, up_i . x).
//
// A warp owns a few inner values of one expert, for all the tokens that chose it. The grid is persistent, and
// a block's warps take neighbouring rows of one expert, so that they share its tokens' activations in L1.
#include "ops/moe/groups.cuh"
#include "ops/moe/store.cuh"

using GateReader = GATE_READER;
using UpReader = UP_READER;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kSlabs = kInner / kRows;
static_assert(kTeam == 1 && kInner % kRows == 0);

extern "C" __global__ void __launch_bounds__(kThreads)
    skinny_gate_up(const Element* x, int tokens, Routes routes, Projection gate, Projection up, float alpha,
                   float limit, Element* inner, Store store) {
  __shared__ Groups groups;
  pdl_wait_and_launch();
  groups.build(routes, tokens * kTopK);
  if (kOffloaded && blockIdx.x == 0) {
    for (int i = threadIdx.x; i < groups.count; i += kThreads) store.count(groups.group[i].expert);
  }

  const Located gates{gate, store}, ups{up, store};
  groups.multiply<kHidden, kSlabs>(
      blockIdx.x * kWarps + shuffle(warp_index(), 0), gridDim.x * kWarps,
      [](int slab) { return Part{slab * kRows, 0}; },
      [&](int expert, int row, int run) {
        return load_gate_up<GateReader, UpReader, kTiles, kTileRows>(gates.of(expert), ups.of(expert), expert, row,
                                                                     run);
      },
      [] {}, [&](uint32 pair) { return x + pair / kTopK * kHidden; },
      [&](const Pass& pass, int pair, const float (&sums)[2 * kTiles]) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const int row = pass.first_row + tile * kTileRows + summed_row();
          inner[pair * kInner + row] = from_float<Element>(
              activate<kActivation>(sums[tile] + gate.bias.at(pass.expert, row),
                                    sums[kTiles + tile] + up.bias.at(pass.expert, row), alpha, limit));
        }
      });
}
