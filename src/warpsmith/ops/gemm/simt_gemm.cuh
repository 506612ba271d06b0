// SIMT GEMM: a weight matrix times many tokens without tensor cores, by one of the inner products of simt_math.cuh.
//
// A block owns 128 rows, half from each of two matrices, and up to kTileTokens tokens. A lane owns four of the rows and
// a warp every fourth token, so a partly filled tile costs only what its tokens cost, to the nearest four. The mainloop
// is double-buffered, with one barrier a step: it multiplies two slices of every row out of one buffer of shared
// memory, while the next two are loaded and then unpacked, once for all tokens, into the other.
//
// There are no bank conflicts. A warp reads either 32 consecutive items (weights) or a single one (activations). It
// writes 16 consecutive items to each of two planes, which lie half the banks apart.
#pragma once

#include "ops/gemm/simt_math.cuh"

namespace ws::simt {

constexpr int kRows = 128, kWarps = 4, kThreads = kWarps * kWarp;  // of a block, as in simt_gemm.py
constexpr int kBuffers = 2;

constexpr int kStepSlices = 2;  // neighbouring lanes load them, which makes a whole 32-byte sector
constexpr int kHalfRows = kRows / 2, kLaneRows = kRows / kWarp;
static_assert(kThreads == kHalfRows * kStepSlices);

// One slice of each of `kCount` rows or tokens.
template <int kChunks, int kParams, int kCount>
struct Plane {
  static constexpr int kBanks = 32;
  uint128 chunk[kChunks][kCount];
  float param[kParams * kCount + kBanks / kStepSlices];  // and the padding
  static_assert(kCount % kBanks == 0);

  WS_DEVICE void write(int index, const Slice<kChunks>& slice) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store_shared(&chunk[i][index], slice.chunk[i]);
#pragma unroll
    for (int i = 0; i < kParams; ++i) param[i * kCount + index] = slice.param[i];
  }

  template <int kWanted>
  WS_DEVICE Slice<kWanted> read(int index, int first_chunk) const {
    Slice<kWanted> slice = {};
#pragma unroll
    for (int i = 0; i < kWanted; ++i) slice.chunk[i] = load_shared(&chunk[first_chunk + i][index]);
#pragma unroll
    for (int i = 0; i < kParams; ++i) slice.param[i] = param[i * kCount + index];
    return slice;
  }
};

// kHalfRows rows of a matrix. Past its `height` they repeat the last.
struct HalfTile {
  Matrix matrix;
  int expert, first_row, height;
};

template <class Math, class TopReader, class BottomReader, int kK, int kTileTokens>
class SimtGemm {
 public:
  using Activations = typename Math::Activations;

  // `row_of(token)` is the row of `x` that holds each of the tile's `tokens`. Call it from the whole block.
  template <class RowOf>
  WS_DEVICE SimtGemm(const HalfTile& top, const HalfTile& bottom, const Activations& x, int tokens, RowOf row_of)
      : tokens_(tokens), warp_(shuffle(warp_index(), 0)) {  // so the compiler knows that lanes branch alike
    __shared__ Buffer buffers[kBuffers];
    const int item = threadIdx.x / kStepSlices, plane = threadIdx.x % kStepSlices;  // what this thread moves
    const int64 first_slice = int64{row_of(ws::min(item, tokens - 1))} * kSlices;
    Top top_weights;
    Bottom bottom_weights;
    decltype(x.fetch(0)) activations;

    const auto fetch = [&](int step) {
      const int slice = ws::min(step * kStepSlices + plane, kSlices - 1);
      top_weights.fetch(top.matrix, top.expert, ws::min(top.first_row + item, top.height - 1), slice);
      bottom_weights.fetch(bottom.matrix, bottom.expert, ws::min(bottom.first_row + item, bottom.height - 1), slice);
      activations = x.fetch(first_slice + slice);
    };
    const auto stage = [&](Buffer& buffer) {
      buffer.top[plane].write(item, top_weights.slice());
      buffer.bottom[plane].write(item, bottom_weights.slice());
      if (item < tokens) buffer.x[plane].write(item, activations.slice());
      sync_block();
    };

    fetch(0);
    stage(buffers[0]);
#pragma unroll 1
    for (int step = 0;; ++step) {
      const bool last = step == ceil_div(kSlices, kStepSlices) - 1;
      if (!last) fetch(step + 1);
      multiply(buffers[step % kBuffers], ws::min(kSlices - step * kStepSlices, kStepSlices));
      if (last) return;
      stage(buffers[(step + 1) % kBuffers]);
    }
  }

  // Calls `use(token, acc)` for each token of this warp. acc[i] is of row 32i + lane, counting the top half first.
  template <class Use>
  WS_DEVICE void each(Use use) const {
    each_token([&](int slot, int token) { use(token, acc_[slot]); });
  }

 private:
  using Top = typename Math::template Weights<TopReader>;
  using Bottom = typename Math::template Weights<BottomReader>;
  static_assert(kTileTokens <= kHalfRows);
  static constexpr int kSlices = kK / Math::kSlice, kWarpTokens = kTileTokens / kWarps;
  static constexpr int kChunks = Math::kChunks, kAtOnce = Math::kChunksAtOnce;

  struct Buffer {
    Plane<kChunks, Top::kParams, kHalfRows> top[kStepSlices];
    Plane<kChunks, Bottom::kParams, kHalfRows> bottom[kStepSlices];
    Plane<kChunks, ws::max(Top::kActivationParams, Bottom::kActivationParams), kTileTokens> x[kStepSlices];
  };

  template <class Visit>
  WS_DEVICE void each_token(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kWarpTokens; ++slot) {
      // Not a `break`, for which clang keeps several copies of the accumulators.
      if (slot * kWarps + warp_ < tokens_) visit(slot, slot * kWarps + warp_);
    }
  }

  WS_DEVICE void multiply(const Buffer& buffer, int planes) {
    constexpr int kEach = kLaneRows / 2;
#pragma unroll 1
    for (uint32 part = 0; part < planes * kChunks; part += kAtOnce) {
      const int plane = part / kChunks, chunk = part % kChunks;
      Slice<kAtOnce> top[kEach], bottom[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        top[i] = buffer.top[plane].template read<kAtOnce>(i * kWarp + lane_index(), chunk);
        bottom[i] = buffer.bottom[plane].template read<kAtOnce>(i * kWarp + lane_index(), chunk);
      }
      each_token([&](int slot, int token) {
        const auto x = buffer.x[plane].template read<kAtOnce>(token, chunk);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          acc_[slot][i] = Top::multiply_add(top[i], x, acc_[slot][i]);
          acc_[slot][kEach + i] = Bottom::multiply_add(bottom[i], x, acc_[slot][kEach + i]);
        }
      });
    }
  }

  int tokens_, warp_;
  float acc_[kWarpTokens][kLaneRows] = {};
};

}  // namespace ws::simt
