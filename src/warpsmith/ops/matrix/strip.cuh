// How an epilogue sees the sums.
#pragma once

#include "ops/matrix/tile.cuh"

namespace ws::core {

constexpr int kStripColumns = 32;

// A lane's eight of 32 consecutive columns of one row. The four lanes of a quad have the same row.
struct Strip {
  static constexpr int kCount = 8;
  int first;  // column
  float values[kCount];

  WS_DEVICE int column(int i) const { return first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // The same columns of a row in memory, which is `width` long: an even number. Zeros past that, or for a null row.
  template <class Stored>
  WS_DEVICE Strip loaded(const Stored* row, int width) const {
    Strip strip = {first, {}};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (!row || column(i) >= width) continue;
      const Pair pair = unpack<Stored>(*reinterpret_cast<const uint32*>(row + column(i)));
      strip.values[i] = pair.low, strip.values[i + 1] = pair.high;
    }
    return strip;
  }

  // The whole warp calls this, with a null row where there is none. Rows are aligned, and `width` a multiple of 8.
  template <class Stored>
  WS_DEVICE void store(Stored* row, int width) const {
    if constexpr (kSame<Stored, float>) {
      struct alignas(8) Two {
        float low, high;
      };
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        if (row && column(i) < width) *reinterpret_cast<Two*>(row + column(i)) = {values[i], values[i + 1]};
      }
    } else {  // a quad transposes its words, so that each lane stores eight neighbours at once
      Words words = Vector<Stored, kCount>::of(values).piece[0];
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
      if (row && own < width) *reinterpret_cast<Words*>(row + own) = words;
    }
  }
};

// Hands a job 16 rows of kWidth columns in each half of its tile, from `row` and `column` of the front half on.
// `sums` are as the tensor cores leave them, the front half's first.
template <int kWidth, class Job>
WS_DEVICE void finish_rows(const Job& job, const Tile& tile, int row, int column, const float (&sums)[kWidth]) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int own = row + lower * 8 + lane_index() / 4;
    const auto finish = job.epilogue(tile, own < tile.rows ? tile.first_row + own : -1);
#pragma unroll
    for (int offset = 0; offset < kWidth; offset += kStripColumns) {
      const int first = tile.first_column + column + offset;
      Strip front = {first, {}}, back = {Job::kPaired ? first : first + kColumns / 2, {}};
#pragma unroll
      for (int i = 0; i < Strip::kCount; ++i) {
        const int index = offset / 2 + i / 2 * 4 + lower * 2 + i % 2;
        front.values[i] = sums[index], back.values[i] = sums[kWidth / 2 + index];
      }
      if constexpr (Job::kPaired) {
        finish(front, back);
      } else {
        finish(front), finish(back);
      }
    }
  }
}

}  // namespace ws::core
