// Pairs of token and expert are sorted by expert. A thread owns a run of them, so that an expert's weights stay in its
// cache, and a last pass sums each token's pairs.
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
// Pairs that a thread takes at a time.
#define CHUNK 1  // knob: 1, 2, 8, 32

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

void run(ws::Tensor x, ws::Tensor gate_up_weight, ws::Tensor down_weight, ws::Tensor ids, ws::Tensor routing_weights,
         ws::Tensor y) {
  const int64_t tokens = x.size(0), hidden = x.size(1), inner = down_weight.size(2), top = ids.size(1);
  if (hidden % LANES || inner % LANES) throw std::invalid_argument("both widths should be multiples of LANES");
  const int32_t* expert = ids.data<int32_t>();
  std::vector<int64_t> pairs(tokens * top);
  std::iota(pairs.begin(), pairs.end(), 0);
  std::ranges::sort(pairs, {}, [&](int64_t pair) { return expert[pair]; });
  std::vector<float> results(tokens * top * hidden);
#pragma omp parallel
  {
    std::vector<float> in(hidden), middle(inner);
#pragma omp for schedule(dynamic, CHUNK)
    for (const int64_t pair : pairs) {
      const auto* gate_up = gate_up_weight.data<ws::bfloat16>() + expert[pair] * 2 * inner * hidden;
      const auto* down = down_weight.data<ws::bfloat16>() + expert[pair] * hidden * inner;
      std::copy_n(x.data<ws::bfloat16>() + pair / top * hidden, hidden, in.begin());
      for (int64_t first = 0; first < inner; first += ROWS) {
        const auto gate = dots(in.data(), gate_up + first * hidden, hidden);
        const auto up = dots(in.data(), gate_up + (inner + first) * hidden, hidden);
        for (int row = 0; row < ROWS; ++row) middle[first + row] = gate[row] / (1 + std::exp(-gate[row])) * up[row];
      }
      for (int64_t first = 0; first < hidden; first += ROWS) {
        std::ranges::copy(dots(middle.data(), down + first * inner, inner), &results[pair * hidden + first]);
      }
    }
#pragma omp for
    for (int64_t token = 0; token < tokens; ++token) {
      std::ranges::fill(in, 0);
      for (int64_t pair = token * top; pair < (token + 1) * top; ++pair) {
        const float weight = routing_weights.data<float>()[pair];
        for (int64_t i = 0; i < hidden; ++i) in[i] += weight * results[pair * hidden + i];
      }
      std::ranges::copy(in, y.data<ws::bfloat16>() + token * hidden);
    }
  }
}
