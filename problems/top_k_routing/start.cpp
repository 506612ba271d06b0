// A thread owns a few tokens at a time, one in each vector lane. Every logit sinks through a sorted list of the best
// so far, with selects in place of branches.
#include <algorithm>
#include <cmath>

#include "warpsmith.h"

// Tokens side by side.
#define LANES 8  // knob: 4, 8, 16, 32
// Vectors of tokens that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

constexpr int kTop = 8;

using Floats [[gnu::vector_size(4 * LANES)]] = float;
using Integers [[gnu::vector_size(4 * LANES)]] = int32_t;

void run(ws::Tensor logits, ws::Tensor ids, ws::Tensor weights) {
  const int64_t tokens = logits.size(0), experts = logits.size(1);
  const float* in = logits.data<float>();
#pragma omp parallel for schedule(dynamic, CHUNK) if (logits.numel() >= SERIAL)
  for (int64_t first = 0; first < tokens; first += LANES) {
    Floats best[kTop];
    Integers chosen[kTop] = {};
    for (Floats& rank : best) rank = Floats{} - INFINITY;
    for (int32_t expert = 0; expert < experts; ++expert) {
      Floats value;
      Integers id = Integers{} + expert;
      for (int lane = 0; lane < LANES; ++lane) value[lane] = in[std::min(first + lane, tokens - 1) * experts + expert];
      for (int rank = 0; rank < kTop; ++rank) {
        const Floats held = best[rank];
        const Integers holder = chosen[rank], wins = value > held;
        best[rank] = wins ? value : held, chosen[rank] = wins ? id : holder;
        value = wins ? held : value, id = wins ? holder : id;
      }
    }
    for (int lane = 0; lane < std::min<int64_t>(LANES, tokens - first); ++lane) {
      int32_t* id = ids.data<int32_t>() + (first + lane) * kTop;
      float *weight = weights.data<float>() + (first + lane) * kTop, sum = 0;
      for (int rank = 0; rank < kTop; ++rank) sum += weight[rank] = std::exp(best[rank][lane] - best[0][lane]);
      for (int rank = 0; rank < kTop; ++rank) weight[rank] /= sum, id[rank] = chosen[rank][lane];
    }
  }
}
