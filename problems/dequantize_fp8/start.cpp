// A thread owns whole rows, and decodes them with integer arithmetic, which vectorises where a table would not.
#include <bit>
#include <cmath>

#include "warpsmith.h"

// Bytes in a vector.
#define LANES 16  // knob: 16, 32, 64
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

constexpr int kBlock = 128;

inline float from_e4m3(uint32_t code) {
  const int32_t magnitude = code & 0x7f;
  const uint32_t normal = (magnitude << 20) + ((127 - 7) << 23),
                 subnormal = std::bit_cast<uint32_t>(magnitude * 0x1p-9f);
  const uint32_t small = -uint32_t(magnitude < 8), nan = -uint32_t(magnitude == 0x7f);
  return std::bit_cast<float>((code & 0x80) << 24 | (subnormal & small) | (normal & ~small) | nan);
}

void run(ws::Tensor codes, ws::Tensor scales, ws::Tensor y) {
  const int64_t rows = codes.size(0), blocks = scales.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK) if (y.numel() >= SERIAL)
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      const uint8_t* in = codes.data<uint8_t>() + (row * blocks + block) * kBlock;
      auto* out = y.data<ws::bfloat16>() + (row * blocks + block) * kBlock;
      const float scale = scales.data<float>()[row / kBlock * blocks + block];
#pragma omp simd simdlen(LANES)
      for (int i = 0; i < kBlock; ++i) out[i].bits = ws::bfloat16(from_e4m3(in[i]) * scale).bits;
    }
  }
}
