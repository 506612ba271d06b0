// A thread owns a panel of weight rows. It widens and transposes the panel once, and sweeps the input past it.
#include <algorithm>
#include <cstring>
#include <vector>

#include "warpsmith.h"

// Floats in a vector.
#define LANES 8  // knob: 4, 8, 16
// The tile of sums that stays in registers: rows, and vectors in each.
#define ROWS 4     // knob: 2, 4, 8
#define VECTORS 2  // knob: 1, 2, 4

constexpr int kColumns = VECTORS * LANES;
using Vector [[gnu::vector_size(4 * LANES)]] = float;

// One tile of c = a b. Each matrix comes with the distance between its rows.
inline void multiply(const float* a, int64_t a_stride, const float* b, int64_t b_stride, float* c, int64_t c_stride,
                     int64_t depth) {
  Vector sums[ROWS][VECTORS] = {};
  for (int64_t step = 0; step < depth; ++step) {
    for (int i = 0; i < VECTORS; ++i) {
      Vector line;
      std::memcpy(&line, b + step * b_stride + i * LANES, sizeof line);
      for (int row = 0; row < ROWS; ++row) sums[row][i] += a[row * a_stride + step] * line;
    }
  }
  for (int row = 0; row < ROWS; ++row) std::memcpy(c + row * c_stride, sums[row], sizeof sums[row]);
}

void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y) {
  const int64_t m = x.size(0), k = x.size(1), n = weight.size(0);
  if (m % ROWS || n % kColumns) throw std::invalid_argument("the output should be whole tiles of ROWS by kColumns");
  const std::vector<float> wide(x.data<ws::bfloat16>(), x.data<ws::bfloat16>() + x.numel());
#pragma omp parallel
  {
    std::vector<float> panel(k * kColumns);
#pragma omp for schedule(dynamic)
    for (int64_t left = 0; left < n; left += kColumns) {
      const auto* rows = weight.data<ws::bfloat16>() + left * k;
      for (int64_t step = 0; step < k; ++step) {
        for (int column = 0; column < kColumns; ++column) panel[step * kColumns + column] = rows[column * k + step];
      }
      for (int64_t top = 0; top < m; top += ROWS) {
        float tile[ROWS * kColumns];
        multiply(&wide[top * k], k, panel.data(), kColumns, tile, kColumns, k);
        auto* out = y.data<ws::bfloat16>() + top * n + left;
        for (int row = 0; row < ROWS; ++row) std::copy_n(tile + row * kColumns, kColumns, out + row * n);
      }
    }
  }
}
