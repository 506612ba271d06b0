// Matrix times a few vectors on the tensor cores, with weights going straight from memory to registers.
//
// The natural fragment gives each row to four lanes, which read half a cache line. Here eight lanes read a
// whole line of one row, and its halves enter `mma` as two columns. Each token enters as two rows, one for
// each half, and only the two products whose halves match are kept. That wastes half of a unit that is idle
// anyway. A dot product may take its terms in any order, so runs are used just as they were loaded.
#pragma once

#include "ops/rows.cuh"

namespace ws {

constexpr int kTileRows = 4;    // weight rows in one mma
constexpr int kTileRuns = 8;    // runs of each
constexpr int kTileTokens = 8;  // tokens in one mma
constexpr int kTokenTiles = 4;  // more tokens than this many tiles hold take another pass over the weights
constexpr int kPassTokens = kTokenTiles * kTileTokens;

// Within a tile: the row that a lane loads, and the token and row of the sum that it ends with.
WS_DEVICE int loaded_row() { return lane_index() / kTileRuns; }
WS_DEVICE int summed_token() { return lane_index() / kTileRows; }
WS_DEVICE int summed_row() { return lane_index() % kTileRows; }

// One warp's product of `kTiles` tiles of rows with up to kPassTokens tokens, each `kWidth` long.
template <class Element, int kWidth, int kTiles>
struct TileProduct {
  int tokens;
  float sums[kTokenTiles][kTiles] = {};

  // Member `member` of a team of `kTeam` takes every kTeam-th batch of `kDepth` lines. `load(run)` gives the
  // lane's rows, `input(token)` a token's activations, and `ready()` is called before the first of those is
  // read.
  template <int kTeam, int kDepth, class Load, class Input, class Ready>
  WS_DEVICE void add(int member, Load load, Input input, Ready ready) {
    using Weights = decltype(load(0));
    static_assert(Weights::kRows == kTiles);
    constexpr int kRun = Weights::kRun, kRuns = kWidth / kRun, kBatch = kDepth * kTileRuns;
    constexpr int kSteps = kRun == 8 ? kDepth : 1;  // decoded at once: packed runs grow too much for more
    constexpr bool kEven = kRuns % (kTeam * kBatch) == 0;
    const Element* inputs[kTokenTiles];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) inputs[i] = input(smaller(i * kTileTokens + summed_token(), tokens - 1));

#pragma unroll 1
    for (int base = 0; base < kRuns; base += kTeam * kBatch) {
      const int first = base + member * kBatch;
      Weights batch[kDepth];
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        const int run = first + step * kTileRuns + lane_index() % kTileRuns;
        batch[step] = load(kEven ? run : smaller(run, kRuns - 1));
      }
      if (base == 0) ready();
      keep_loads_above();
#pragma unroll
      for (int step = 0; step < kDepth; step += kSteps) {
        Vector<Element, kRun> weights[kSteps][kTiles];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          batch[step + i].each([&](int tile, const auto& row) { weights[i][tile] = row.template elements<Element>(); });
        }
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          if (i == 0 || i * kTileTokens < tokens)
            multiply<kEven>(weights, inputs[i], first + step * kTileRuns, sums[i]);
        }
      }
    }
  }

  // Calls `use(token, sums)` for each token of this lane; sums[t] belongs to row kTileRows * t +
  // summed_row().
  template <class Use>
  WS_DEVICE void each(Use use) const {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const int token = i * kTileTokens + summed_token();
      if (token < tokens) use(token, sums[i]);
    }
  }

 private:
  template <bool kEven, int kSteps, int kRun>
  WS_DEVICE static void multiply(const Vector<Element, kRun> (&weights)[kSteps][kTiles], const Element* input,
                                 int first, float (&totals)[kTiles]) {
    using Run = Vector<Element, kRun>;
    const auto activations = [&](int run) {
      return kEven || run * kRun < kWidth ? Run::load(input + run * kRun) : Run{};
    };
    float products[kTiles][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int run = first + step * kTileRuns + lane_index() % 4;
      const Run left = activations(run), right = activations(run + 4);
#pragma unroll
      for (int i = 0; i < kRun / 2; i += 2) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma<Element>(products[tile], {left.word(i), right.word(i), left.word(i + 1), right.word(i + 1)},
                       {weights[step][tile].word(i), weights[step][tile].word(i + 1)});
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) totals[tile] += products[tile][0] + products[tile][3];
  }
};

}  // namespace ws
