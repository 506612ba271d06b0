// A thread owns whole rows, and keeps a running log-sum-exp over tiles that stay in its cache.
#include <algorithm>
#include <cmath>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Logits in a tile.
#define TILE 1024  // knob: 256, 1024, 4096, 16384
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 8

void run(ws::Tensor logits, ws::Tensor labels, ws::Tensor loss) {
  const int64_t tokens = logits.size(0), vocabulary = logits.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK)
  for (int64_t token = 0; token < tokens; ++token) {
    const auto* in = logits.data<ws::bfloat16>() + token * vocabulary;
    float largest = -INFINITY, sum = 0;
    for (int64_t first = 0; first < vocabulary; first += TILE) {
      const int64_t last = std::min(first + TILE, vocabulary);
      const float before = largest;
#pragma omp simd simdlen(LANES) reduction(max : largest)
      for (int64_t i = first; i < last; ++i) largest = in[i] > largest ? float(in[i]) : largest;
      sum *= expf(before - largest);
#pragma omp simd simdlen(LANES) reduction(+ : sum)
      for (int64_t i = first; i < last; ++i) sum += expf(in[i] - largest);
    }
    loss.data<float>()[token] = largest + std::log(sum) - in[labels.data<int32_t>()[token]];
  }
}
