// A thread owns whole rows, and passes over each three times: for the mean, the variance and the result.
#include <cmath>

#include "warpsmith.h"

// Elements in a vector.
#define LANES 8  // knob: 4, 8, 16
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor x, ws::Tensor norm_weight, ws::Tensor norm_bias, float eps, ws::Tensor y) {
  const int64_t tokens = x.size(0), hidden = x.size(1);
  const float *weight = norm_weight.data<float>(), *bias = norm_bias.data<float>();
#pragma omp parallel for schedule(dynamic, CHUNK) if (x.numel() >= SERIAL)
  for (int64_t token = 0; token < tokens; ++token) {
    const float* in = x.data<float>() + token * hidden;
    float* out = y.data<float>() + token * hidden;
    float sum = 0, squares = 0;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
    for (int64_t i = 0; i < hidden; ++i) sum += in[i];
    const float mean = sum / hidden;
#pragma omp simd simdlen(LANES) reduction(+ : squares)
    for (int64_t i = 0; i < hidden; ++i) squares += (in[i] - mean) * (in[i] - mean);
    const float scale = 1 / std::sqrt(squares / hidden + eps);
#pragma omp simd simdlen(LANES)
    for (int64_t i = 0; i < hidden; ++i) out[i] = (in[i] - mean) * scale * weight[i] + bias[i];
  }
}
