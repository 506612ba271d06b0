// Powers of two on the multiply-add units, which take some of the load off the slow special-function unit.
// The idea is FlashAttention-4's.
#pragma once

#include "device.cuh"

namespace ws {

// 2^x for x up to 127, within 1.1e-4 of it: a fortieth of BF16's rounding. It is exact at whole numbers, and is 0 from
// -127 down and for NaN.
WS_DEVICE float polynomial_exp2(float x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: a sum with it is whole, and has x in its lowest bits
  x = fmaxf(x, -127.0f);
  const float rounded = x + kRounder, rest = x - (rounded - kRounder);
  // Of the cubics that are 1 at 0, the one with the least relative error from -0.5 to 0.5.
  const float power = fmaf(fmaf(fmaf(0.0550089512f, rest, 0.24221101f), rest, 0.69328293f), rest, 1.0f);
  return as_float(as_bits(power) + (as_bits(rounded) << 23));
}

// Of every 16 consecutive values of `index`, `kSixteenths` evenly spaced ones take the polynomial. The choice costs
// nothing in an unrolled loop.
template <int kSixteenths>
WS_DEVICE float mixed_exp2(float x, int index) {
  return index * kSixteenths % 16 < kSixteenths ? polynomial_exp2(x) : fast_exp2(x);
}

}  // namespace ws
