// The epilogue of every GEMV and GEMM that ends a sublayer: out = residual + scale * (value + bias).
#pragma once

#include "device.cuh"

namespace ws {

template <class Stored>
struct Output {
  Stored* values;
  const float* residual;  // or null

  // The residual is loaded apart from `store`, so that a kernel can start this load early.
  WS_DEVICE float base(int64 index) const { return residual ? residual[index] : 0.0f; }

  WS_DEVICE void store(int64 index, float base, float scale, float value) const {
    values[index] = from_float<Stored>(fmaf(scale, value, base));
  }
};

// A vector for each expert, in a view of any strides. A null one is all zeros.
template <class Stored>
struct Bias {
  const Stored* values;
  int64 expert_stride, stride;

  WS_DEVICE float at(int expert, int index) const {
    return values ? to_float(values[expert * expert_stride + index * stride]) : 0.0f;
  }
};

}  // namespace ws
