// Small helpers over the primitives, the same on every target. Every kernel starts from this header.
#pragma once

#include "primitives.cuh"

namespace ws {

constexpr float kLog2E = 1.44269504088896341f;

WS_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
template <class T>
WS_DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
WS_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

WS_DEVICE int lane_index() { return threadIdx.x % kWarp; }
WS_DEVICE int warp_index() { return threadIdx.x / kWarp; }

WS_DEVICE float infinity() { return as_float(0x7f800000); }
WS_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
WS_DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp(-x)); }

// An integer that sorts as the float does, with -0 equal to 0. NaN gives 1, below minus infinity, so that
// 0 stays free to mean "no candidate".
WS_DEVICE uint32 sort_key(float value) {
  const uint32 bits = as_bits(value + 0.0f);
  return value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}
WS_DEVICE float from_sort_key(uint32 key) { return as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// ---- Conversion between FP32 and a stored type: float, bf16 or f16

template <class Stored>
WS_DEVICE float to_float(Stored value) {
  if constexpr (kSame<Stored, float>) {
    return value;
  } else {
    return unpack<Stored>(value.bits).low;
  }
}

template <class Stored>
WS_DEVICE Stored from_float(float value) {
  if constexpr (kSame<Stored, float>) {
    return value;
  } else {
    return {static_cast<uint16>(pack<Stored>(value, 0.0f))};
  }
}

// `kCount` consecutive values as they lie in memory: a whole number of aligned 16-byte chunks.
template <class Stored, int kCount>
struct Vector {
  static constexpr int kChunks = kCount * sizeof(Stored) / sizeof(uint128);
  static_assert(kChunks * sizeof(uint128) == kCount * sizeof(Stored));
  uint128 chunk[kChunks];

  WS_DEVICE static Vector load(const Stored* address) { return *reinterpret_cast<const Vector*>(address); }
  WS_DEVICE void store(Stored* address) const { *reinterpret_cast<Vector*>(address) = *this; }

  WS_DEVICE uint32& word(int index) { return chunk[index / 4].word[index % 4]; }
  WS_DEVICE uint32 word(int index) const { return chunk[index / 4].word[index % 4]; }

  WS_DEVICE float operator[](int index) const {
    if constexpr (kSame<Stored, float>) {
      return as_float(word(index));
    } else {
      const Pair pair = unpack<Stored>(word(index / 2));
      return index % 2 ? pair.high : pair.low;
    }
  }

  WS_DEVICE static Vector of(const float (&values)[kCount]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      if constexpr (kSame<Stored, float>) {
        vector.word(i) = as_bits(values[i]);
      } else {
        vector.word(i) = pack<Stored>(values[2 * i], values[2 * i + 1]);
      }
    }
    return vector;
  }
};

// ---- Sums and maxima over a warp

WS_DEVICE float shuffle(float value, int from_lane) { return as_float(shuffle(as_bits(value), from_lane)); }
WS_DEVICE int shuffle(int value, int from_lane) { return shuffle(static_cast<uint32>(value), from_lane); }
WS_DEVICE float shuffle_xor(float value, int lane_mask) { return as_float(shuffle_xor(as_bits(value), lane_mask)); }

// Tells the compiler that all lanes agree, so that it branches and addresses from the warp's own registers.
WS_DEVICE int uniform(int value) { return shuffle(value, 0); }

// Every lane gets the sum over its aligned group of `kLanes`.
template <int kLanes = kWarp>
WS_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

// NaN only if every lane holds NaN.
WS_DEVICE float warp_max(float value) { return from_sort_key(warp_max(sort_key(value))); }

// The sum over this lane and those below it.
WS_DEVICE uint32 warp_running_sum(uint32 value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint32 below = shuffle(value, (lane_index() - distance) & (kWarp - 1));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace ws
