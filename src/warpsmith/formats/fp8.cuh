// The reader of block-scaled FP8. Each row has its own copy of its blocks' scales, so rows slice and stack freely.
#pragma once

#include "formats/packed.cuh"

namespace ws {

struct BlockFp8 : ByDecoding<BlockFp8, 16> {
  static constexpr int kVec = 16, kBlockVecs = 8;
  static constexpr Footprint kFootprint = {kVec * kBlockVecs, kBlockVecs * sizeof(uint128), sizeof(float)};
  uint128 codes;
  float scale;

  WS_DEVICE static BlockFp8 load(const Matrix& matrix, int expert, int row, int vec) {
    const BlockAddress<float, kBlockVecs> place(matrix, expert, row, vec);
    return {{}, load_streaming(place.codes), *place.header};
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kVec; ++i) values[i] = unscaled(i) * scale;
  }

  WS_DEVICE float dot(const Activations<kVec>& x) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kVec; ++i) sum = fmaf(unscaled(i), x.value[i], sum);
    return sum * scale;
  }

 private:
  WS_DEVICE float unscaled(int index) const {
    const Pair pair = unpack_e4m3(codes.word[index / 4] >> index / 2 % 2 * 16);
    return index % 2 ? pair.high : pair.low;
  }
};

}  // namespace ws
