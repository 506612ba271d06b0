// 16-bit floats for the CPU. They convert to and from float implicitly, rounding to the nearest and ties to even,
// in integer arithmetic that compilers vectorise.
#pragma once

#include <cstdint>
#include <cstring>

namespace ws {
namespace detail {

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_of(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t shift_rounding(uint32_t bits, int places) {
  return (bits + (1u << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

constexpr uint32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;

}  // namespace detail

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  bfloat16(float value) {
    const uint32_t wide = detail::bits_of(value);
    bits = (wide & detail::kMagnitude) > detail::kInfinity ? 0x7fc0 : detail::shift_rounding(wide, 16);
  }
  operator float() const { return detail::float_of(uint32_t{bits} << 16); }
};

struct float16 {
  uint16_t bits;

  float16() = default;
  float16(float value) {
    using namespace detail;
    const uint32_t wide = bits_of(value), magnitude = wide & kMagnitude;
    // Floats just above a half are 2^-24 apart, as subnormals are, so the addition does the rounding.
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const uint32_t normal = shift_rounding(magnitude - kBiasGap, kDropped);
    const uint32_t finite = magnitude < bits_of(0x1p-14f) ? subnormal : normal < kInfinite ? normal : kInfinite;
    bits = (wide >> 16 & kSign) | (magnitude > kInfinity ? 0x7e00 : finite);
  }
  operator float() const {
    using namespace detail;
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t normal = (magnitude << kDropped) + (magnitude < kInfinite ? kBiasGap : 2 * kBiasGap);
    const uint32_t subnormal = bits_of(static_cast<int32_t>(magnitude) * 0x1p-24f);
    return float_of((bits & kSign) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }

 private:
  static constexpr int kDropped = 23 - 10;  // bits of mantissa
  static constexpr uint32_t kBiasGap = (127 - 15) << 23, kSign = 0x8000, kInfinite = 0x7c00;
};

}  // namespace ws
