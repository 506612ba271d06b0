// The GEMM's accumulators, as an epilogue sees them.
#pragma once

#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemm_config.cuh"

namespace ws::gemm {

constexpr int kFragmentColumns = 32;

struct alignas(8) Float2 {
  float low, high;
};

// A lane's eight of 32 consecutive columns of one row. The four lanes of a quad have the same row.
struct AccFragment {
  static constexpr int kCount = 8;
  int first;  // column
  float values[kCount];

  WS_DEVICE int column(int i) const { return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  WS_DEVICE void add(const Bias<Element>& bias, int expert, int width) {
    if (!bias.values) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += bias.at(expert, ws::min(column(i), width - 1));
  }

  // Loads these columns of a row, still packed. They are zero past `width`, which is even, and for a null row.
  template <class Stored>
  WS_DEVICE Vector<Stored, kCount> load(const Stored* row, int width) const {
    Vector<Stored, kCount> vector = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (!row || column(i) >= width) continue;
      if constexpr (kSame<Stored, float>) {
        const Float2 two = *reinterpret_cast<const Float2*>(row + column(i));
        vector.word(i) = as_bits(two.low), vector.word(i + 1) = as_bits(two.high);
      } else {
        vector.word(i / 2) = *reinterpret_cast<const uint32*>(row + column(i));
      }
    }
    return vector;
  }

  // The whole warp calls this, with a null row where there is none. Rows are aligned, and `width` a multiple of 8.
  template <class Stored>
  WS_DEVICE void store(Stored* row, int width) const {
    if constexpr (kSame<Stored, float>) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        if (row && column(i) < width) *reinterpret_cast<Float2*>(row + column(i)) = {values[i], values[i + 1]};
      }
    } else {  // a quad transposes its words, so that each lane stores eight neighbours at once
      uint128 words = Vector<Stored, kCount>::of(values).chunk[0];
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          uint32 &low = words.word[i * (3 - bit)], &high = words.word[i * (3 - bit) + bit];
          const bool upper = threadIdx.x & bit;
          const uint32 traded = shuffle_xor(upper ? low : high, bit);
          low = upper ? traded : low, high = upper ? high : traded;
        }
      }
      const int start = first + threadIdx.x % 4 * 8;
      if (row && start < width) *reinterpret_cast<uint128*>(row + start) = words;
    }
  }
};

// A matrix's row, or null for row -1.
template <class Stored>
WS_DEVICE Stored* row_of(Stored* matrix, int row, int width) {
  return row < 0 ? nullptr : matrix + int64{row} * width;
}

// Runs the problem's epilogue on 16 rows of kWidth columns in each half of its tile, from `top` and `left` in the front
// half on. `acc` is as the tensor cores leave them, the front half's first.
template <int kWidth, class Problem>
WS_DEVICE void run_epilogue(const Problem& problem, const Tile& tile, int top, int left, const float (&acc)[kWidth]) {
  constexpr int kHalfFragments = kWidth / kFragmentColumns;
  constexpr int kBatch = ws::min(4, 2 * kHalfFragments);  // fragments whose loads are in flight together
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int in_tile = top + lower * 8 + lane_index() / 4, row = in_tile < tile.rows ? tile.first_row + in_tile : -1;
    const auto finish = problem.epilogue(tile, row);
    const auto fragment = [&](int index) {
      const int half = Problem::kPaired ? 0 : index / kHalfFragments * kBlockN / 2;
      AccFragment part = {tile.first_column + half + left + index % kHalfFragments * kFragmentColumns, {}};
#pragma unroll
      for (int i = 0; i < AccFragment::kCount; ++i) part.values[i] = acc[16 * index + i / 2 * 4 + lower * 2 + i % 2];
      return part;
    };
    if constexpr (Problem::kPaired) {
#pragma unroll
      for (int i = 0; i < kHalfFragments; ++i) finish(fragment(i), fragment(kHalfFragments + i));
    } else {
#pragma unroll
      for (int first = 0; first < 2 * kHalfFragments; first += kBatch) {
        decltype(problem.load(row, fragment(0))) loaded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) loaded[i] = problem.load(row, fragment(first + i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) finish(fragment(first + i), loaded[i]);
      }
    }
  }
}

}  // namespace ws::gemm
