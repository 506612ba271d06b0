// A thread owns whole groups of 128 weights, which share a scale. A byte's low half is the earlier weight.
#include <cstdint>

#include "warpsmith.h"

// Bytes in a vector.
#define LANES 16  // knob: 16, 32, 64
// Groups that a thread takes at a time.
#define CHUNK 32  // knob: 32, 128, 512, 2048
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

constexpr int kGroup = 128;

void run(ws::Tensor packed, ws::Tensor scales, ws::Tensor y) {
  const int64_t groups = scales.numel();
#pragma omp parallel for schedule(dynamic, CHUNK) if (y.numel() >= SERIAL)
  for (int64_t group = 0; group < groups; ++group) {
    const int8_t* in = packed.data<int8_t>() + group * kGroup / 2;
    auto* out = y.data<ws::bfloat16>() + group * kGroup;
    const float scale = scales.data<ws::bfloat16>()[group];
#pragma omp simd simdlen(LANES)
    for (int i = 0; i < kGroup / 2; ++i) {
      out[2 * i].bits = ws::bfloat16((int8_t(in[i] << 4) >> 4) * scale).bits;
      out[2 * i + 1].bits = ws::bfloat16((in[i] >> 4) * scale).bits;
    }
  }
}
