// A thread owns a few queries that share a key head. It walks the page table twice: for the scores, then the values.
#include <algorithm>
#include <cmath>
#include <vector>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Queries that share each load of a key or a value.
#define QUERIES 1  // knob: 1, 2, 4, 8
// Sets of queries that a thread takes at a time.
#define CHUNK 1  // knob: 1, 2, 4

inline void softmax(float* scores, int64_t count, float scale) {
  float largest = -INFINITY, sum = 0;
#pragma omp simd simdlen(LANES) reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) largest = scores[i] > largest ? scores[i] : largest;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += scores[i] = expf((scores[i] - largest) * scale);
  const float share = 1 / sum;
  for (int64_t i = 0; i < count; ++i) scores[i] *= share;
}

void run(ws::Tensor q, ws::Tensor keys, ws::Tensor values, ws::Tensor page_table, ws::Tensor o) {
  const int64_t heads = q.size(1), group = q.size(2), width = q.size(3), queries = q.size(0) * heads * group;
  const int64_t page = keys.size(2), pages = page_table.size(1), length = pages * page;
  if (group % QUERIES) throw std::invalid_argument("the group should be a multiple of QUERIES");
#pragma omp parallel for schedule(dynamic, CHUNK)
  for (int64_t first = 0; first < queries; first += QUERIES) {
    const int32_t* table = page_table.data<int32_t>() + first / group / heads * pages;
    const int64_t head = first / group % heads;
    const auto place = [&](int64_t token) {
      return ((table[token / page] * heads + head) * page + token % page) * width;
    };
    const auto* in = q.data<ws::bfloat16>() + first * width;
    std::vector<float> rows(in, in + QUERIES * width), scores(QUERIES * length);
    for (int64_t token = 0; token < length; ++token) {
      const auto* key = keys.data<ws::bfloat16>() + place(token);
      for (int query = 0; query < QUERIES; ++query) {
        const float* row = &rows[query * width];
        float sum = 0;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
        for (int64_t i = 0; i < width; ++i) sum += row[i] * key[i];
        scores[query * length + token] = sum;
      }
    }
    for (int query = 0; query < QUERIES; ++query) softmax(&scores[query * length], length, 1 / std::sqrt(float(width)));
    std::ranges::fill(rows, 0);
    for (int64_t token = 0; token < length; ++token) {
      const auto* value = values.data<ws::bfloat16>() + place(token);
      for (int query = 0; query < QUERIES; ++query) {
        float *row = &rows[query * width], weight = scores[query * length + token];
#pragma omp simd simdlen(LANES)
        for (int64_t i = 0; i < width; ++i) row[i] += weight * value[i];
      }
    }
    std::ranges::copy(rows, o.data<ws::bfloat16>() + first * width);
  }
}
