// A thread owns whole tokens, and sums a tile of columns over the token's experts in FP32.
#include <algorithm>

#include "warpsmith.h"

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Columns summed at once.
#define TILE 128  // knob: 32, 128, 512, 2048
// Tokens that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor rows, ws::Tensor places, ws::Tensor routing_weights, ws::Tensor y) {
  const int64_t tokens = places.size(0), top = places.size(1), hidden = rows.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK) if (rows.numel() >= SERIAL)
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t first = 0; first < hidden; first += TILE) {
      const int count = std::min<int64_t>(TILE, hidden - first);
      float sum[TILE] = {};
      for (int64_t pair = token * top; pair < (token + 1) * top; ++pair) {
        const auto* row = rows.data<ws::bfloat16>() + places.data<int32_t>()[pair] * hidden + first;
        const float weight = routing_weights.data<float>()[pair];
#pragma omp simd simdlen(LANES)
        for (int i = 0; i < count; ++i) sum[i] += weight * row[i];
      }
      std::copy_n(sum, count, y.data<ws::bfloat16>() + token * hidden + first);
    }
  }
}
