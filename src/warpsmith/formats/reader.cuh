// A weight format is a reader, which turns a run of consecutive weights into registers:
//
//   kRun                             how many weights a run holds
//   kFootprint                       what a row takes in memory
//   load(matrix, expert, row, run)   issues the loads and returns the run, still packed; all zero bits are zeros
//   decode(values)                   the run in FP32, exactly
//   dot(x)                           its dot product with a run of `Activations`
//   elements<Element>()              the run as 16-bit floats, for the tensor cores; `Packed` also has a quicker
//   `shrunk()`
#pragma once

#include "device.cuh"

namespace ws {

// Where a stack of matrices lies. Strides count the format's blocks, which for plain floats are single weights.
// A lone matrix is expert 0.
struct Matrix {
  const void* codes;
  const void* headers;
  int64 expert_stride, row_stride;
};

// The unit that a `Matrix` counts in: so many weights, and their bytes in each plane.
struct Footprint {
  int weights, code_bytes, header_bytes;
};

// A run in FP32, and the sum of each stretch of it, which a format's offsets multiply.
constexpr int kSummed = 16;
template <int kRun>
struct Activations {
  static constexpr int kSums = ws::max(kRun / kSummed, 1);
  float value[kRun], sum[kSums];

  WS_DEVICE void add_up() {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum[i / kSummed] = i % kSummed ? sum[i / kSummed] + value[i] : value[i];
  }
};

// `dot` and `elements` for a reader that has nothing quicker than `decode`.
template <class Reader, int kRun>
struct ByDecoding {
  WS_DEVICE float dot(const Activations<kRun>& x) const {
    float values[kRun];
    static_cast<const Reader*>(this)->decode(values);
    float sum = values[0] * x.value[0];
#pragma unroll
    for (int i = 1; i < kRun; ++i) sum = fmaf(values[i], x.value[i], sum);
    return sum;
  }

  template <class Element>
  WS_DEVICE Vector<Element, kRun> elements() const {
    float values[kRun];
    static_cast<const Reader*>(this)->decode(values);
    return Vector<Element, kRun>::of(values);
  }
};

// Several runs as one, to keep step with a format whose runs are longer.
template <class Reader, int kLength>
struct Widened : ByDecoding<Widened<Reader, kLength>, kLength> {
  static constexpr int kRun = kLength, kParts = kRun / Reader::kRun;
  static constexpr Footprint kFootprint = Reader::kFootprint;
  Reader part[kParts];

  WS_DEVICE static Widened load(const Matrix& matrix, int expert, int row, int run) {
    Widened widened;
#pragma unroll
    for (int i = 0; i < kParts; ++i) widened.part[i] = Reader::load(matrix, expert, row, run * kParts + i);
    return widened;
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kParts; ++i) part[i].decode(values + i * Reader::kRun);
  }
};

}  // namespace ws
