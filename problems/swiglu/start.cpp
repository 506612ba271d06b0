// A thread owns whole rows, and passes over each once.
#include <cmath>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor x, ws::Tensor y) {
  const int64_t tokens = y.size(0), inner = y.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK) if (y.numel() >= SERIAL)
  for (int64_t token = 0; token < tokens; ++token) {
    const auto *gate = x.data<ws::bfloat16>() + token * 2 * inner, *up = gate + inner;
    auto* out = y.data<ws::bfloat16>() + token * inner;
#pragma omp simd simdlen(LANES)
    for (int64_t i = 0; i < inner; ++i) out[i].bits = ws::bfloat16(gate[i] / (1 + expf(-gate[i])) * up[i]).bits;
  }
}
