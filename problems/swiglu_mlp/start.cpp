// Two passes, in which a thread owns a few weight rows and applies them to a block of tokens. The first pass fuses the
// gate, the up projection and the activation.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "warpsmith.h"

// Partial sums in each dot product.
#define LANES 16  // knob: 8, 16, 32, 64
// Weight rows that share each load of the input.
#define ROWS 1  // knob: 1, 2, 4, 8
// Tokens in a block, which should stay in the cache.
#define TOKENS 16  // knob: 4, 16, 64, 256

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

void run(ws::Tensor x, ws::Tensor gate_weight, ws::Tensor up_weight, ws::Tensor down_weight, ws::Tensor y) {
  const int64_t tokens = x.size(0), hidden = x.size(1), inner = gate_weight.size(0);
  if (hidden % LANES || inner % LANES) throw std::invalid_argument("both widths should be multiples of LANES");
  const std::vector<float> wide(x.data<ws::bfloat16>(), x.data<ws::bfloat16>() + x.numel());
  std::vector<float> middle(TOKENS * inner);
#pragma omp parallel
  for (int64_t block = 0; block < tokens; block += TOKENS) {
    const int64_t count = std::min<int64_t>(TOKENS, tokens - block);
#pragma omp for
    for (int64_t first = 0; first < inner; first += ROWS) {
      for (int64_t token = 0; token < count; ++token) {
        const float* in = &wide[(block + token) * hidden];
        const auto gate = dots(in, gate_weight.data<ws::bfloat16>() + first * hidden, hidden);
        const auto up = dots(in, up_weight.data<ws::bfloat16>() + first * hidden, hidden);
        float* out = &middle[token * inner + first];
        for (int row = 0; row < ROWS; ++row) out[row] = gate[row] / (1 + std::exp(-gate[row])) * up[row];
      }
    }
#pragma omp for
    for (int64_t first = 0; first < hidden; first += ROWS) {
      for (int64_t token = 0; token < count; ++token) {
        const auto sums = dots(&middle[token * inner], down_weight.data<ws::bfloat16>() + first * inner, inner);
        std::ranges::copy(sums, y.data<ws::bfloat16>() + (block + token) * hidden + first);
      }
    }
  }
}
