// The reader of plain BF16 and FP16 weights.
#pragma once

#include "formats/reader.cuh"

namespace ws {

// Without `kAligned`, rows may start anywhere and are read a weight at a time.
template <class Stored, bool kAligned>
struct Dense {
  static constexpr int kRun = 8;
  Vector<Stored, kRun> weights;

  WS_DEVICE static Dense load(const Matrix& matrix, int expert, int row, int run) {
    const Stored* first = reinterpret_cast<const Stored*>(matrix.row(expert, row)) + run * kRun;
    Dense dense;
    if constexpr (kAligned) {
      dense.weights.piece[0] = load_once(reinterpret_cast<const Words*>(first));
    } else {
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) {
        dense.weights.word(i) = first[2 * i].bits | uint32{first[2 * i + 1].bits} << 16;
      }
    }
    return dense;
  }

  WS_DEVICE void decode(float (&values)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = weights[i];
  }

  WS_DEVICE float dot(const float (&x)[kRun]) const {
    float sum = weights[0] * x[0];
#pragma unroll
    for (int i = 1; i < kRun; ++i) sum = fmaf(weights[i], x[i], sum);
    return sum;
  }

  template <class Element>
  WS_DEVICE Vector<Element, kRun> elements() const {
    return weights;
  }
};

}  // namespace ws
