// How an epilogue sees the sums.
#pragma once

#include "ops/matrix/tile.cuh"
#include "ops/output.cuh"

namespace ws::core {

constexpr int kStripColumns = 32;

struct alignas(8) Two {
  float low, high;
};

// A lane's eight of 32 consecutive columns of one row. The four lanes of a quad have the same row.
struct Strip {
  static constexpr int kCount = 8;
  int first;  // column
  float values[kCount];

  WS_DEVICE int column(int i) const { return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  WS_DEVICE void add(const Bias<Element>& bias, int expert, int width) {
    if (!bias.values) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += bias.at(expert, ws::min(column(i), width - 1));
  }

  // These columns of a row in memory, still packed. Zeros past `width`, which is even, and for a null row.
  template <class Stored>
  WS_DEVICE Vector<Stored, kCount> load(const Stored* row, int width) const {
    Vector<Stored, kCount> vector = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (!row || column(i) >= width) continue;
      if constexpr (kSame<Stored, float>) {
        const Two two = *reinterpret_cast<const Two*>(row + column(i));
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
        if (row && column(i) < width) *reinterpret_cast<Two*>(row + column(i)) = {values[i], values[i + 1]};
      }
    } else {  // a quad transposes its words, so that each lane stores eight neighbours at once
      uint128 words = Vector<Stored, kCount>::of(values).piece[0];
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
      const int own = first + threadIdx.x % 4 * 8;
      if (row && own < width) *reinterpret_cast<uint128*>(row + own) = words;
    }
  }
};

// Null for row -1.
template <class Stored>
WS_DEVICE Stored* row_of(Stored* matrix, int row, int width) {
  return row < 0 ? nullptr : matrix + int64{row} * width;
}

// Hands a job 16 rows of kWidth columns in each half of its tile, from `top` and `left` in the front half on.
// `sums` are as the tensor cores leave them, the front half's first.
template <int kWidth, class Job>
WS_DEVICE void finish_rows(const Job& job, const Tile& tile, int top, int left, const float (&sums)[kWidth]) {
  constexpr int kHalfStrips = kWidth / kStripColumns;
  constexpr int kBatch = ws::min(4, 2 * kHalfStrips);  // strips whose loads are in flight together
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int own = top + lower * 8 + lane_index() / 4, row = own < tile.rows ? tile.first_row + own : -1;
    const auto finish = job.epilogue(tile, row);
    const auto strip = [&](int index) {
      const int half = Job::kPaired ? 0 : index / kHalfStrips * kColumns / 2;
      Strip strip = {tile.first_column + half + left + index % kHalfStrips * kStripColumns, {}};
#pragma unroll
      for (int i = 0; i < Strip::kCount; ++i) strip.values[i] = sums[16 * index + i / 2 * 4 + lower * 2 + i % 2];
      return strip;
    };
    if constexpr (Job::kPaired) {
#pragma unroll
      for (int i = 0; i < kHalfStrips; ++i) finish(strip(i), strip(kHalfStrips + i));
    } else {
#pragma unroll
      for (int first = 0; first < 2 * kHalfStrips; first += kBatch) {
        decltype(job.load(row, strip(0))) loaded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) loaded[i] = job.load(row, strip(first + i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) finish(strip(first + i), loaded[i]);
      }
    }
  }
}

}  // namespace ws::core
