// A thread owns whole tokens, so that one row of angles serves every head from its cache.
#include <cstdint>

#include "warpsmith.h"

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Tokens that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor x, ws::Tensor cosines, ws::Tensor sines, ws::Tensor y) {
  const int64_t tokens = x.size(0), heads = x.size(1), pairs = x.size(2) / 2;
#pragma omp parallel for schedule(dynamic, CHUNK) if (x.numel() >= SERIAL)
  for (int64_t token = 0; token < tokens; ++token) {
    const float *cos = cosines.data<float>() + token * pairs, *sin = sines.data<float>() + token * pairs;
    for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
      const auto* in = x.data<ws::bfloat16>() + head * 2 * pairs;
      auto* out = y.data<ws::bfloat16>() + head * 2 * pairs;
#pragma omp simd simdlen(LANES)
      for (int64_t i = 0; i < pairs; ++i) {
        const float a = in[i], b = in[pairs + i];
        out[i].bits = ws::bfloat16(a * cos[i] - b * sin[i]).bits;
        out[pairs + i].bits = ws::bfloat16(b * cos[i] + a * sin[i]).bits;
      }
    }
  }
}
