// A thread owns whole rows. Since (1 + tanh u) / 2 = 1 / (1 + exp -2u), an element costs one exponential.
#include <cmath>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 4, 8, 16
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

constexpr float kSlope = 1.5957691f, kCubic = 0.044715f;  // the slope is 2 sqrt(2 / pi)

void run(ws::Tensor x, ws::Tensor bias, ws::Tensor y) {
  const int64_t tokens = x.size(0), inner = x.size(1);
  const float* shift = bias.data<float>();
#pragma omp parallel for schedule(dynamic, CHUNK) if (x.numel() >= SERIAL)
  for (int64_t token = 0; token < tokens; ++token) {
    const float* in = x.data<float>() + token * inner;
    float* out = y.data<float>() + token * inner;
#pragma omp simd simdlen(LANES)
    for (int64_t i = 0; i < inner; ++i) {
      const float value = in[i] + shift[i];
      out[i] = value / (1 + expf(-kSlope * value * (1 + kCubic * value * value)));
    }
  }
}
