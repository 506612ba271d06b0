// One pass where PyTorch makes four. A thread owns runs of CHUNK values.
#include <algorithm>

#include "warpsmith.h"

#ifndef CHUNK
#define CHUNK 256  // knob: 64, 256, 4096, 65536
#endif
#ifndef LANES
#define LANES 4  // knob: 4, 8, 16
#endif

void run(ws::Tensor x, ws::Tensor gate, ws::Tensor y) {
  const float *in = x.data<float>(), *gates = gate.data<float>();
  float* out = y.data<float>();
  const int64_t count = x.numel();
#pragma omp parallel for
  for (int64_t start = 0; start < count; start += CHUNK) {
    const int64_t end = std::min(start + CHUNK, count);
#pragma omp simd simdlen(LANES)
    for (int64_t i = start; i < end; ++i) {
      const float positive = in[i] > 0 ? in[i] : 0;
      out[i] = positive * positive * gates[i] + in[i];
    }
  }
}
