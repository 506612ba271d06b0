// The reader of plain BF16, FP16 and FP32 weights.
#pragma once

#include "formats/reader.cuh"

namespace ws {

// Without `kAligned`, rows of 16-bit weights may start anywhere, and are read a weight at a time.
template <class Stored, bool kAligned = true>
struct Dense : ByDecoding<Dense<Stored, kAligned>, 8> {
  static constexpr int kVec = 8;
  static constexpr Footprint kFootprint = {1, sizeof(Stored), 0};
  Vector<Stored, kVec> weights;

  WS_DEVICE static Dense load(const Matrix& matrix, int expert, int row, int vec) {
    const Stored* first =
        static_cast<const Stored*>(matrix.codes) + expert * matrix.expert_stride + row * matrix.row_stride + vec * kVec;
    Dense dense;
    if constexpr (kAligned) {
#pragma unroll
      for (int i = 0; i < dense.weights.kChunks; ++i) {
        dense.weights.chunk[i] = load_streaming(reinterpret_cast<const uint128*>(first) + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVec / 2; ++i)
        dense.weights.word(i) = first[2 * i].bits | uint32{first[2 * i + 1].bits} << 16;
    }
    return dense;
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kVec; ++i) values[i] = weights[i];
  }

  template <class Element>
  WS_DEVICE Vector<Element, kVec> elements() const {
    if constexpr (kSame<Element, Stored>) {
      return weights;
    } else {
      return ByDecoding<Dense, kVec>::template elements<Element>();
    }
  }
};

}  // namespace ws
