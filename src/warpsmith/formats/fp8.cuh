// The reader of block-scaled FP8. Each row has its own copy of its blocks' scales, so rows slice and stack freely.
#pragma once

#include "formats/packed.cuh"

namespace ws {

struct BlockFp8 : ByDecoding<BlockFp8, 16> {
  static constexpr int kRun = 16, kBlockRuns = 8;
  static constexpr Footprint kFootprint = {kRun * kBlockRuns, kBlockRuns * sizeof(uint128), sizeof(float)};
  uint128 codes;
  float scale;

  WS_DEVICE static BlockFp8 load(const Matrix& matrix, int expert, int row, int run) {
    const Place<float, kBlockRuns> place(matrix, expert, row, run);
    return {{}, load_streaming(place.codes), *place.header};
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = unscaled(i) * scale;
  }

  WS_DEVICE float dot(const Activations<kRun>& x) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum = fmaf(unscaled(i), x.value[i], sum);
    return sum * scale;
  }

 private:
  WS_DEVICE float unscaled(int index) const {
    const Pair pair = unpack_e4m3(codes.word[index / 4] >> index / 2 % 2 * 16);
    return index % 2 ? pair.high : pair.low;
  }
};

}  // namespace ws
