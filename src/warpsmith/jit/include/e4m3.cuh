// The 8-bit float with four bits of exponent, as a stored type. `unpack_e4m3` is among the primitives.
#pragma once

#include "device.cuh"

namespace ws {

struct e4m3 {
  uint8 bits;
};

constexpr float kLargestE4m3 = 448.0f;

// Two of them in the low half of a word. It rounds to the nearest even, saturates, and keeps NaN.
WS_DEVICE uint32 pack_e4m3(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
#else
  const auto narrow = [](float value) -> uint32 {
    const float size = fminf(fabsf(value), kLargestE4m3);
    const uint32 normal = as_bits(size) - (127 - 7 << 23);
    // Subnormals are multiples of 2^-9, as are the floats just above 2^14: the sum does the rounding.
    const uint32 code =
        size < 0x1p-6f ? as_bits(size + 0x1p14f) - as_bits(0x1p14f) : normal + 0x7ffff + (normal >> 20 & 1) >> 20;
    return value != value ? 0x7f : as_bits(value) >> 24 & 0x80 | code;
  };
  return narrow(low) | narrow(high) << 8;
#endif
}

}  // namespace ws
