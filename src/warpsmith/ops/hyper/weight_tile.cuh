// Sixteen rows of a small matrix times up to eight tokens, on the tensor cores.
//
// The whole matrix is a few megabytes, so a launch is all latency. A lane therefore holds its weights in registers from
// before `pdl_wait_and_launch`. A dot product may take its terms in any order, so vectors are used just as they were
// loaded: lane 4q + j has vector j of every four, of rows q and q + 8 and of token q.
#pragma once

#include "ops/gemm/weight_rows.cuh"
#include "ops/hyper/hyper.cuh"

namespace ws {

constexpr int kTileRows = 16;
constexpr int kTokens = BLOCK_TOKENS;

// The tokens in shared memory. Their padding makes neighbours start on different banks.
template <int kK>
struct alignas(16) StagedTokens {
  Element row[kTokens][kK + 32];
};

// What `hyper_down` gives each token for each stream: whole tiles of `down`, and then one of `inject`.
constexpr int kRankTiles = ceil_div(kRank, kTileRows);
constexpr int kSums = (kRankTiles + kInjects) * kTileRows;

// The row and the token of a lane's result `i`.
WS_DEVICE int result_row(int i) { return lane_index() / 4 + i / 2 * 8; }
WS_DEVICE int result_token(int i) { return lane_index() % 4 * 2 + i % 2; }

// `kWarps` warps share the kK columns of a tile.
template <class Reader, int kK, int kWarps>
class WeightTile {
 public:
  // The tile starts at `first_row` and `first_column`. Any rows past `last_row` repeat it.
  WS_DEVICE WeightTile(const Matrix& matrix, int first_row, int last_row, int first_column)
      : matrix_(matrix), first_row_(first_row), last_row_(last_row), first_vec_(first_column / kVec) {
#pragma unroll
    for (int step = 0; step < kHeld; ++step) held_[step] = load(step);
    keep_loads_above();
  }

  // Dequantises as many weights as registers allow. Call it while the tokens are on their way from memory.
  WS_DEVICE void unpack() {
    keep_loads_above();
#pragma unroll
    for (int step = 0; step < kUnpacked; ++step) unpacked_[step] = held_[step].unpacked();
  }

  // This warp's part of the product.
  WS_DEVICE void multiply(const StagedTokens<kK>& tokens, float (&results)[4]) const {
    constexpr int kChains = 4;  // of MMAs that each wait for the one before
    const Element* token = tokens.row[lane_index() / 4 % kTokens];
    float sums[kChains][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto [top, bottom] =
          step < kUnpacked ? unpacked_[step % kUnpacked] : (step < kHeld ? held_[step % kHeld] : load(step)).unpacked();
      const Vec x = vec(step) < kVecs ? Vec::load(token + vec(step) * kVec) : Vec{};
#pragma unroll
      for (int i = 0; i < kVec / 2; i += 2) {
        mma<Element>(sums[(step * kVec / 4 + i / 2) % kChains],
                     {top.word(i), bottom.word(i), top.word(i + 1), bottom.word(i + 1)}, {x.word(i), x.word(i + 1)});
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = sums[0][i] + sums[1][i] + (sums[2][i] + sums[3][i]);
  }

 private:
  static constexpr int kVec = Reader::kVec, kVecs = kK / kVec, kSteps = ceil_div(kVecs, (4 * kWarps));
  static constexpr int kRegisters = kTokens * kK > 16384 ? 40 : 96;  // for weights, beside those of the tokens
  static constexpr int kHeld = ws::min(kSteps, kRegisters / 8);
  static constexpr int kUnpacked = ws::min(kHeld, ws::max(kRegisters / kVec, 1));

  using Vec = Vector<Element, kVec>;
  struct Unpacked {
    Vec top, bottom;
  };
  struct Vecs {
    Reader top, bottom;

    WS_DEVICE Unpacked unpacked() const {
      return {top.template elements<Element>(), bottom.template elements<Element>()};
    }
  };

  WS_DEVICE static int vec(int step) { return (step * kWarps + warp_index() % kWarps) * 4 + lane_index() % 4; }

  WS_DEVICE Vecs load(int step) const {
    const auto row = [&](int i) {
      const int index = ws::min(first_row_ + result_row(i), last_row_);
      return Reader::load(matrix_, 0, index, first_vec_ + ws::min(vec(step), kVecs - 1));
    };
    return {row(0), row(2)};
  }

  Matrix matrix_;
  int first_row_, last_row_, first_vec_;
  Vecs held_[kHeld];
  Unpacked unpacked_[kUnpacked];
};

}  // namespace ws
