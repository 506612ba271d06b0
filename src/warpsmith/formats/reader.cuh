// A weight format is a reader, which brings a vector of consecutive weights of one row into registers. It has:
//
//   kVec                             how many weights a vector holds
//   kFootprint                       what a row takes in memory
//   load(matrix, expert, row, vec)   issues the loads and returns the vector, still packed; all zero bits are zeros
//   decode(values)                   the vector in FP32, exactly
//   dot(x)                           its dot product with a vector of `Activations`, for the GEMV
//   elements<Element>()              the vector as 16-bit floats, for the GEMMs
//
// `Packed` also has `scaled_down()`, a quicker `elements` for the skinny GEMM, and `integers(i)`, for DP4A. IMMA
// takes its codes and scales as they are.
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

// A vector in FP32, and the sum of each stretch of it, which a format's offsets multiply.
constexpr int kSummed = 16;
template <int kVec>
struct Activations {
  static constexpr int kSums = ws::max(kVec / kSummed, 1);
  float value[kVec], sum[kSums];

  WS_DEVICE void add_up() {
#pragma unroll
    for (int i = 0; i < kVec; ++i) sum[i / kSummed] = i % kSummed ? sum[i / kSummed] + value[i] : value[i];
  }
};

// `dot` and `elements` for a reader that has nothing quicker than `decode`.
template <class Reader, int kVec>
struct ByDecoding {
  WS_DEVICE float dot(const Activations<kVec>& x) const {
    float values[kVec];
    static_cast<const Reader*>(this)->decode(values);
    float sum = values[0] * x.value[0];
#pragma unroll
    for (int i = 1; i < kVec; ++i) sum = fmaf(values[i], x.value[i], sum);
    return sum;
  }

  template <class Element>
  WS_DEVICE Vector<Element, kVec> elements() const {
    float values[kVec];
    static_cast<const Reader*>(this)->decode(values);
    return Vector<Element, kVec>::of(values);
  }
};

// Several vectors as one, to keep step with a format whose vectors are longer.
template <class Reader, int kLength>
struct Widened : ByDecoding<Widened<Reader, kLength>, kLength> {
  static constexpr int kVec = kLength, kParts = kVec / Reader::kVec;
  static constexpr Footprint kFootprint = Reader::kFootprint;
  Reader part[kParts];

  WS_DEVICE static Widened load(const Matrix& matrix, int expert, int row, int vec) {
    Widened widened;
#pragma unroll
    for (int i = 0; i < kParts; ++i) widened.part[i] = Reader::load(matrix, expert, row, vec * kParts + i);
    return widened;
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kParts; ++i) part[i].decode(values + i * Reader::kVec);
  }
};

}  // namespace ws
