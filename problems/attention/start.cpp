// A thread owns a few queries of one head, and holds all their scores. Keys are transposed once, in panels.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Floats in a vector.
#define LANES 8  // knob: 4, 8, 16
// The tile of sums that stays in registers: queries, and vectors in each.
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

inline void softmax(float* scores, int64_t count, float scale) {
  float largest = -INFINITY, sum = 0;
#pragma omp simd simdlen(LANES) reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) largest = scores[i] > largest ? scores[i] : largest;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += scores[i] = expf((scores[i] - largest) * scale);
  const float share = 1 / sum;
  for (int64_t i = 0; i < count; ++i) scores[i] *= share;
}

void run(ws::Tensor q, ws::Tensor k, ws::Tensor v, ws::Tensor o) {
  const int64_t heads = q.size(0), tokens = q.size(1), width = q.size(2);
  if (tokens % kColumns || tokens % ROWS || width % kColumns)
    throw std::invalid_argument("sizes should be whole tiles");
  const std::vector<float> values(v.data<ws::bfloat16>(), v.data<ws::bfloat16>() + v.numel());
  std::vector<float> keys(k.numel());
#pragma omp parallel
  {
#pragma omp for
    for (int64_t key = 0; key < k.size(0) * tokens; ++key) {
      const auto* in = k.data<ws::bfloat16>() + key * width;
      float* out = &keys[key / kColumns * kColumns * width + key % kColumns];
      for (int64_t i = 0; i < width; ++i) out[i * kColumns] = in[i];
    }
    std::vector<float> rows(ROWS * width), scores(ROWS * tokens);
#pragma omp for schedule(dynamic, 8)
    for (int64_t query = 0; query < heads * tokens; query += ROWS) {
      const int64_t head = query / tokens * tokens * width;
      std::copy_n(q.data<ws::bfloat16>() + query * width, rows.size(), rows.begin());
      for (int64_t key = 0; key < tokens; key += kColumns) {
        multiply(rows.data(), width, &keys[head + key * width], kColumns, &scores[key], tokens, width);
      }
      for (int row = 0; row < ROWS; ++row) softmax(&scores[row * tokens], tokens, 1 / std::sqrt(float(width)));
      for (int64_t left = 0; left < width; left += kColumns) {
        multiply(scores.data(), tokens, &values[head + left], width, &rows[left], width, tokens);
      }
      std::ranges::copy(rows, o.data<ws::bfloat16>() + query * width);
    }
  }
}
