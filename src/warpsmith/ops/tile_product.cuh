// Matrix times a few vectors on the tensor cores, with weights going straight from memory to registers.
//
// The natural fragment gives each row to four lanes, which read half a cache line. Here eight lanes read a
// whole line of one row, and its halves enter `mma` as two columns. Each token enters as two rows, one for
// each half, and only the two products whose halves match are kept. That wastes half of a unit that is idle
// anyway. A dot product may take its terms in any order, so runs are used just as they were loaded.
#pragma once

#include "ops/rows.cuh"
#include "ops/tiles.cuh"

using namespace ws;

constexpr int kTileRows = 4;              // weight rows in one mma
constexpr int kTileRuns = 8;              // runs of each: a line
constexpr int kTileTokens = 8;            // tokens in one mma
constexpr int kTokenTiles = TOKEN_TILES;  // more tokens than this many tiles hold take another pass over the weights
constexpr int kPassTokens = kTokenTiles * kTileTokens;
constexpr bool kAhead = PREFETCH_NEXT;
constexpr int kTiles = kRows / kTileRows;

// Within a tile: the row that a lane loads, and the token and row of the sum that it ends with.
WS_DEVICE int loaded_row() { return lane_index() / kTileRuns; }
WS_DEVICE int summed_token() { return lane_index() / kTileRows; }
WS_DEVICE int summed_row() { return lane_index() % kTileRows; }

// One pass of one warp over some rows, of which each member of its team takes every kTeam-th batch of kDepth lines.
// With no tokens it stands for no work.
struct Pass {
  int expert, first_row, member, first_token, tokens;
};

// A warp's products with rows `kWidth` long. `load(expert, row, run)` gives their runs, and `input(token)` a token's
// activations. The loads of each batch, the next pass's first included, are issued as early as registers allow: for
// plain weights when the last batch has been used, and with kAhead, for those that take long to decode, before it is.
template <class Element, int kWidth, class Load, class Input>
class TileProduct {
  using Weights = decltype((*static_cast<Load*>(nullptr))(0, 0, 0));
  static constexpr int kCount = Weights::kRows, kRun = Weights::kRun, kRuns = kWidth / kRun;
  static constexpr int kBatch = kDepth * kTileRuns, kStride = kTeam * kBatch;
  static constexpr bool kEven = kRuns % kStride == 0;
  using Run = Vector<Element, kRun>;

  struct Batch {
    Weights line[kDepth];
  };
  struct Tokens {  // one tile of them
    Run half[kDepth][2];
  };

 public:
  // `ready()` comes between the first weights and the first activations.
  template <class Ready>
  WS_DEVICE TileProduct(Load load, Input input, const Pass& first, Ready ready) : load(load), input(input) {
    if (first.tokens) fetch_weights(first, 0);
    ready();
    if (kAhead && first.tokens) coming_tokens = fetch_tokens(row_of(first, 0), first, 0);
  }

  // `use(token, sums)` takes the lane's results: sums[t] belongs to row kTileRows * t + summed_row().
  template <class Use>
  WS_DEVICE void multiply(const Pass& pass, const Pass& next, Use use) {
    const Element* rows[kTokenTiles];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) rows[i] = row_of(pass, i);
    const Element* next_row = kAhead && next.tokens ? row_of(next, 0) : nullptr;
    float sums[kTokenTiles][kCount] = {}, unit[kCount];  // what each tile's sums count in

#pragma unroll 1
    for (int base = 0; base < kRuns; base += kStride) {
      const bool last = base + kStride >= kRuns;
      const Pass then = last ? next : pass;
      const int then_base = last ? 0 : base + kStride;
      const Batch batch = coming;
      const Tokens tokens = kAhead ? coming_tokens : fetch_tokens(rows[0], pass, base);
      if (kAhead && then.tokens) {
        coming_tokens = fetch_tokens(last ? next_row : rows[0], then, then_base);
        fetch_weights(then, then_base);
      }

      Run weights[kDepth][kCount];
#pragma unroll
      for (int line = 0; line < kDepth; ++line) {
        batch.line[line].each([&]<class Reader>(int tile, const Reader& row) {
          if constexpr (kSame<Element, bf16> && requires { Reader::kShrunk; }) {
            weights[line][tile] = row.shrunk(), unit[tile] = Reader::kShrunk;
          } else {
            weights[line][tile] = row.template elements<Element>(), unit[tile] = 1.0f;
          }
        });
      }
      add(weights, tokens, sums[0]);
#pragma unroll
      for (int i = 1; i < kTokenTiles; ++i) {
        if (i * kTileTokens < pass.tokens) add(weights, fetch_tokens(rows[i], pass, base), sums[i]);
      }
      if (!kAhead && then.tokens) fetch_weights(then, then_base);
    }

#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int tile = 0; tile < kCount; ++tile) sums[i][tile] *= unit[tile];
      if (const int token = i * kTileTokens + summed_token(); token < pass.tokens)
        use(pass.first_token + token, sums[i]);
    }
  }

 private:
  Load load;
  Input input;
  Batch coming;
  Tokens coming_tokens;

  // Lanes with no token of their own repeat the last.
  WS_DEVICE const Element* row_of(const Pass& pass, int tile) const {
    return input(pass.first_token + ws::min(tile * kTileTokens + summed_token(), pass.tokens - 1));
  }

  WS_DEVICE void fetch_weights(const Pass& pass, int base) {
#pragma unroll
    for (int line = 0; line < kDepth; ++line) {
      const int run = base + pass.member * kBatch + line * kTileRuns + lane_index() % kTileRuns;
      coming.line[line] = load(pass.expert, pass.first_row + loaded_row(), kEven ? run : ws::min(run, kRuns - 1));
    }
    keep_loads_above();
  }

  WS_DEVICE static Tokens fetch_tokens(const Element* row, const Pass& pass, int base) {
    Tokens tokens;
#pragma unroll
    for (int i = 0; i < 2 * kDepth; ++i) {
      const int run = base + pass.member * kBatch + 4 * i + lane_index() % 4;
      tokens.half[i / 2][i % 2] = kEven || run < kRuns ? Run::load(row + run * kRun) : Run{};
    }
    return tokens;
  }

  WS_DEVICE static void add(const Run (&weights)[kDepth][kCount], const Tokens& tokens, float (&sums)[kCount]) {
    float products[kCount][4] = {};
#pragma unroll
    for (int line = 0; line < kDepth; ++line) {
      const auto& [left, right] = tokens.half[line];
#pragma unroll
      for (int i = 0; i < kRun / 2; i += 2) {
#pragma unroll
        for (int tile = 0; tile < kCount; ++tile) {
          mma<Element>(products[tile], {left.word(i), right.word(i), left.word(i + 1), right.word(i + 1)},
                       {weights[line][tile].word(i), weights[line][tile].word(i + 1)});
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kCount; ++tile) sums[tile] += products[tile][0] + products[tile][3];
  }
};
