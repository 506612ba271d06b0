// A thread owns a few weight rows at a time, and applies them to every token while they are in its cache.
#include <array>
#include <numeric>
#include <vector>

#include "warpsmith.h"

// Partial sums in each dot product.
#define LANES 16  // knob: 8, 16, 32, 64
// Weight rows that share each load of the input.
#define ROWS 1  // knob: 1, 2, 4, 8
// Sets of rows that a thread takes at a time.
#define CHUNK 16  // knob: 4, 16, 64

// The products of `x` with ROWS consecutive rows.
inline std::array<float, ROWS> dots(const float* x, const ws::bfloat16* rows, int64_t width) {
  float partial[ROWS][LANES] = {};
  for (int64_t first = 0; first < width; first += LANES) {
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; ++row) {
#pragma omp simd
      for (int lane = 0; lane < LANES; ++lane) partial[row][lane] += x[first + lane] * rows[row * width + first + lane];
    }
  }
  std::array<float, ROWS> sums;
  for (int row = 0; row < ROWS; ++row) sums[row] = std::reduce(partial[row], partial[row] + LANES);
  return sums;
}

void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y) {
  const int64_t tokens = x.size(0), k = x.size(1), n = weight.size(0);
  if (k % LANES || n % ROWS) throw std::invalid_argument("the weight should be whole tiles of ROWS by LANES");
  const std::vector<float> wide(x.data<ws::bfloat16>(), x.data<ws::bfloat16>() + x.numel());
  auto* out = y.data<ws::bfloat16>();
#pragma omp parallel for schedule(dynamic, CHUNK)
  for (int64_t first = 0; first < n; first += ROWS) {
    for (int64_t token = 0; token < tokens; ++token) {
      const auto sums = dots(&wide[token * k], weight.data<ws::bfloat16>() + first * k, k);
      for (int row = 0; row < ROWS; ++row) out[token * n + first + row] = sums[row];
    }
  }
}
