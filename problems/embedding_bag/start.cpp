// A thread owns whole bags, and sums a tile of columns over the bag's rows in FP32.
#include <algorithm>

#include "warpsmith.h"

// Elements in a vector.
#define LANES 8  // knob: 8, 16, 32
// Columns summed at once.
#define TILE 64  // knob: 32, 64, 128, 256
// Bags that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor table, ws::Tensor ids, ws::Tensor y) {
  const int64_t bags = ids.size(0), size = ids.size(1), width = table.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK) if (ids.numel() * width >= SERIAL)
  for (int64_t bag = 0; bag < bags; ++bag) {
    const int32_t* members = ids.data<int32_t>() + bag * size;
    for (int64_t first = 0; first < width; first += TILE) {
      const int count = std::min<int64_t>(TILE, width - first);
      float sum[TILE] = {};
      for (int64_t member = 0; member < size; ++member) {
        const auto* row = table.data<ws::bfloat16>() + members[member] * width + first;
#pragma omp simd simdlen(LANES)
        for (int i = 0; i < count; ++i) sum[i] += row[i];
      }
      std::copy_n(sum, count, y.data<ws::bfloat16>() + bag * width + first);
    }
  }
}
