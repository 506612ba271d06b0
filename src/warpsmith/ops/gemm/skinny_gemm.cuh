// Skinny GEMM: a weight matrix times a few tokens on the tensor cores. Weights go straight from global memory to
// registers.
//
// The usual `mma` fragment gives each row to four lanes, which would read half a cache line. Here eight lanes read a
// whole line of one row, and its halves enter `mma` as two columns. Each token enters as two rows, one for each half,
// and only the two results whose halves match are kept. That wastes half of a unit that is idle anyway. A dot product
// may take its K elements in any order, so vectors are used just as they were loaded.
#pragma once

#include "ops/gemm/weight_rows.cuh"

namespace ws {

constexpr int kMmaRows = 4;    // weight rows in one mma
constexpr int kLineVecs = 8;   // vectors of each of them: a cache line
constexpr int kMmaTokens = 8;  // tokens in one mma

// `SkinnyConfig` in config.py chooses these, and says what each is.
template <int kRows_, int kWarpsPerRow_, int kWarps_, int kLoadsInFlight_, int kTokenTiles_, bool kPrefetchNext_>
struct SkinnyConfig {
  static constexpr int kRows = kRows_, kWarpsPerRow = kWarpsPerRow_, kWarps = kWarps_;
  static constexpr int kLoadsInFlight = kLoadsInFlight_, kTokenTiles = kTokenTiles_;
  static constexpr bool kPrefetchNext = kPrefetchNext_;
  static constexpr int kThreads = kWarps * kWarp, kRowTiles = kRows / kMmaRows, kPassTokens = kTokenTiles * kMmaTokens;
};

// Within one mma: the row that a lane loads, and the token and row of its accumulator.
WS_DEVICE int loaded_row() { return lane_index() / kLineVecs; }
WS_DEVICE int acc_token() { return lane_index() / kMmaRows; }
WS_DEVICE int acc_row() { return lane_index() % kMmaRows; }

// One pass of one warp over some rows. The warps that share those rows split K: this one takes every kWarpsPerRow-th
// batch of kLoadsInFlight lines, from batch `split` on. A pass with no tokens stands for no work.
struct Pass {
  int expert, first_row, split, first_token, tokens;
};

// A warp's mainloop over rows that are kK long. `load(expert, row, vec)` gives their vectors, and `input(token)` a
// token's activations. Each batch's loads, even the next pass's first, are issued as early as registers allow: after
// the previous batch is multiplied, or with kPrefetchNext, for weights that take long to dequantise, before that.
template <class Config, class Element, int kK, class Load, class Input>
class SkinnyGemm {
  static constexpr int kLoadsInFlight = Config::kLoadsInFlight, kTokenTiles = Config::kTokenTiles;
  static constexpr bool kPrefetchNext = Config::kPrefetchNext;
  using Weights = decltype((*static_cast<Load*>(nullptr))(0, 0, 0));
  static constexpr int kCount = Weights::kRows, kVec = Weights::kVec, kVecs = kK / kVec;
  static constexpr int kBatch = kLoadsInFlight * kLineVecs, kStride = Config::kWarpsPerRow * kBatch;
  static constexpr bool kEven = kVecs % kStride == 0;
  using Vec = Vector<Element, kVec>;

  struct Batch {
    Weights line[kLoadsInFlight];
  };
  struct Tokens {  // the activations of one tile of tokens
    Vec half[kLoadsInFlight][2];
  };

 public:
  // `ready()` is called between the loads of the first weights and of the first activations.
  template <class Ready>
  WS_DEVICE SkinnyGemm(Load load, Input input, const Pass& first, Ready ready) : load(load), input(input) {
    if (first.tokens) fetch_weights(first, 0);
    ready();
    if (kPrefetchNext && first.tokens) next_tokens = fetch_tokens(row_of(first, 0), first, 0);
  }

  // `use(token, acc)` takes the lane's results: acc[t] belongs to row kMmaRows * t + summed_row().
  template <class Use>
  WS_DEVICE void multiply(const Pass& pass, const Pass& next, Use use) {
    const Element* rows[kTokenTiles];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) rows[i] = row_of(pass, i);
    const Element* next_row = kPrefetchNext && next.tokens ? row_of(next, 0) : nullptr;
    float acc[kTokenTiles][kCount] = {}, unscale[kCount];  // the factor that undoes `scaled_down`

#pragma unroll 1
    for (int base = 0; base < kVecs; base += kStride) {
      const bool last = base + kStride >= kVecs;
      const Pass then = last ? next : pass;
      const int then_base = last ? 0 : base + kStride;
      const Batch batch = next_weights;
      const Tokens tokens = kPrefetchNext ? next_tokens : fetch_tokens(rows[0], pass, base);
      if (kPrefetchNext && then.tokens) {
        next_tokens = fetch_tokens(last ? next_row : rows[0], then, then_base);
        fetch_weights(then, then_base);
      }

      Vec weights[kLoadsInFlight][kCount];
#pragma unroll
      for (int line = 0; line < kLoadsInFlight; ++line) {
        batch.line[line].each([&]<class Reader>(int tile, const Reader& row) {
          if constexpr (kSame<Element, bf16> && requires { Reader::kScaleDown; }) {
            weights[line][tile] = row.scaled_down(), unscale[tile] = Reader::kScaleDown;
          } else {
            weights[line][tile] = row.template elements<Element>(), unscale[tile] = 1.0f;
          }
        });
      }
      multiply_add(weights, tokens, acc[0]);
#pragma unroll
      for (int i = 1; i < kTokenTiles; ++i) {
        if (i * kMmaTokens < pass.tokens) multiply_add(weights, fetch_tokens(rows[i], pass, base), acc[i]);
      }
      if (!kPrefetchNext && then.tokens) fetch_weights(then, then_base);
    }

#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
      for (int tile = 0; tile < kCount; ++tile) acc[i][tile] *= unscale[tile];
      if (const int token = i * kMmaTokens + acc_token(); token < pass.tokens) use(pass.first_token + token, acc[i]);
    }
  }

 private:
  Load load;
  Input input;
  Batch next_weights;
  Tokens next_tokens;

  // Lanes past the last token repeat the last.
  WS_DEVICE const Element* row_of(const Pass& pass, int tile) const {
    return input(pass.first_token + ws::min(tile * kMmaTokens + acc_token(), pass.tokens - 1));
  }

  WS_DEVICE void fetch_weights(const Pass& pass, int base) {
#pragma unroll
    for (int line = 0; line < kLoadsInFlight; ++line) {
      const int vec = base + pass.split * kBatch + line * kLineVecs + lane_index() % kLineVecs;
      next_weights.line[line] = load(pass.expert, pass.first_row + loaded_row(), kEven ? vec : ws::min(vec, kVecs - 1));
    }
    keep_loads_above();
  }

  WS_DEVICE static Tokens fetch_tokens(const Element* row, const Pass& pass, int base) {
    Tokens tokens;
#pragma unroll
    for (int i = 0; i < 2 * kLoadsInFlight; ++i) {
      const int vec = base + pass.split * kBatch + 4 * i + lane_index() % 4;
      tokens.half[i / 2][i % 2] = kEven || vec < kVecs ? Vec::load(row + vec * kVec) : Vec{};
    }
    return tokens;
  }

  WS_DEVICE static void multiply_add(const Vec (&weights)[kLoadsInFlight][kCount], const Tokens& tokens,
                                     float (&acc)[kCount]) {
    float results[kCount][4] = {};
#pragma unroll
    for (int line = 0; line < kLoadsInFlight; ++line) {
      const auto& [left, right] = tokens.half[line];
#pragma unroll
      for (int i = 0; i < kVec / 2; i += 2) {
#pragma unroll
        for (int tile = 0; tile < kCount; ++tile) {
          mma<Element>(results[tile], {left.word(i), right.word(i), left.word(i + 1), right.word(i + 1)},
                       {weights[line][tile].word(i), weights[line][tile].word(i + 1)});
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kCount; ++tile) acc[tile] += results[tile][0] + results[tile][3];
  }
};

}  // namespace ws
