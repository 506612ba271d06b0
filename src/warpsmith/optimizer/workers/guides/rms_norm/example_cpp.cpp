// A thread owns whole rows. It reads each twice, the second time from its cache.
#include <cmath>

#include "warpsmith.h"

// Elements in a vector.
#define LANES 16  // knob: 8, 16, 32

void run(ws::Tensor x, ws::Tensor norm_weight, float eps, ws::Tensor y) {
  const int64_t tokens = x.size(0), hidden = x.size(1);
  const auto* weight = norm_weight.data<ws::bfloat16>();
#pragma omp parallel for
  for (int64_t token = 0; token < tokens; ++token) {
    const auto* in = x.data<ws::bfloat16>() + token * hidden;
    auto* out = y.data<ws::bfloat16>() + token * hidden;
    float squares = 0;
#pragma omp simd simdlen(LANES) reduction(+ : squares)
    for (int64_t i = 0; i < hidden; ++i) squares += in[i] * in[i];
    const float scale = 1 / std::sqrt(squares / hidden + eps);
#pragma omp simd simdlen(LANES)
    for (int64_t i = 0; i < hidden; ++i) out[i].bits = ws::bfloat16(in[i] * scale * weight[i]).bits;
  }
}
