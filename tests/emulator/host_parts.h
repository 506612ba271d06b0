// What the emulator's two sets of primitives, host.h and host_amd.h, are made of.
#pragma once

// For the emulator's own work, which is no access by the kernel.
#define WS_UNCHECKED [[gnu::noinline, gnu::no_sanitize("thread", "undefined")]] inline

namespace ws::host {

using Whole = uint32 __attribute__((vector_size(sizeof(uint128))));

constexpr uint32 kSign = 0x80000000;
constexpr uint32 kCanonicalNan = 0x7fff;          // in both 16-bit formats
constexpr uint32 kHalfRebias = (127 - 15) << 23;  // between the exponents of FP32 and FP16

// Drops the last `count` bits, rounding to the nearest even.
WS_DEVICE uint32 round_off(uint32 bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

template <class Element>
WS_UNCHECKED uint32 narrow(float value) {
  if (value != value) return kCanonicalNan;
  if constexpr (kSame<Element, bf16>) return round_off(as_bits(value), 16);
  const uint32 sign = (as_bits(value) & kSign) >> 16;
  const float size = fabsf(value);
  if (size >= 65520.0f) return sign | 0x7c00;
  // Subnormals are multiples of 2^-24, as are the floats just above a half: the sum does the rounding.
  if (size < 0x1p-14f) return sign | (as_bits(size + 0.5f) - as_bits(0.5f));
  return sign | round_off(as_bits(size) - kHalfRebias, 13);
}

WS_UNCHECKED float widen_half(uint32 bits) {
  const uint32 sign = bits << 16 & kSign, size = bits & 0x7fff;
  if (size > 0x7c00) return as_float(~kSign);
  if (size == 0x7c00) return as_float(sign | 0x7f800000);
  if (size < 0x0400) return as_float(sign | as_bits(size * 0x1p-24f));
  return as_float(sign | ((size << 13) + kHalfRebias));
}

WS_DEVICE float flush(float x) { return fabsf(x) < 0x1p-126f ? as_float(as_bits(x) & kSign) : x; }

template <class Offer>
WS_DEVICE Offer* const* meet(const char* operation, Offer& offer) {
  return reinterpret_cast<Offer* const*>(emulator::meet_warp(operation, &offer));
}

WS_UNCHECKED uint32 shuffle(uint32 value, int from_lane) {
  struct {
    uint32 value, from_lane, result;
  } mine = {value, static_cast<uint32>(from_lane) % kWarp};
  if (const auto lanes = meet("shuffle", mine)) {
    for (int lane = 0; lane < kWarp; ++lane) lanes[lane]->result = lanes[lanes[lane]->from_lane]->value;
  }
  return mine.result;
}

WS_UNCHECKED uint32 warp_max(uint32 value) {
  if (const auto lanes = meet("warp_max", value)) {
    uint32 largest = 0;
    for (int lane = 0; lane < kWarp; ++lane) largest = *lanes[lane] > largest ? *lanes[lane] : largest;
    for (int lane = 0; lane < kWarp; ++lane) *lanes[lane] = largest;
  }
  return value;
}

struct Fragments {
  float sums[4];
  uint32 a[4], b[2];
};

template <class Element>
WS_UNCHECKED Fragments mma(Fragments mine) {
  const auto lanes = meet("mma", mine);
  if (!lanes) return mine;
  Pair a[16][8], b[8][8];  // [row][k / 2] and [column][k / 2]
  for (int lane = 0; lane < kWarp; ++lane) {
    const int quad = lane / 4, pair = lane % 4;
    for (int i = 0; i < 4; ++i) a[quad + i % 2 * 8][pair + i / 2 * 4] = unpack<Element>(lanes[lane]->a[i]);
    for (int i = 0; i < 2; ++i) b[quad][pair + i * 4] = unpack<Element>(lanes[lane]->b[i]);
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const Pair *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
      double sum = lanes[lane]->sums[i];
      for (int k = 0; k < 8; ++k) {
        sum += double{row[k].low} * column[k].low + double{row[k].high} * column[k].high;
      }
      lanes[lane]->sums[i] = sum;
    }
  }
  return mine;
}

struct IntegerFragments {
  int sums[4];
  uint32 a[4], b[2];
};

WS_UNCHECKED IntegerFragments imma(IntegerFragments mine) {
  const auto lanes = meet("imma", mine);
  if (!lanes) return mine;
  for (int column = 0; column < 8; ++column) {
    for (int k = 0; k < 32; k += 4) {
      const uint32 b = lanes[4 * column + k / 4 % 4]->b[k / 16];
      for (int row = 0; b && row < 16; ++row) {
        const uint32 a = lanes[row % 8 * 4 + k / 4 % 4]->a[row / 8 + k / 16 * 2];
        int& sum = lanes[row % 8 * 4 + column / 2]->sums[row / 8 * 2 + column % 2];
        for (int shift = 0; shift < 32; shift += 8) sum += uint8(a >> shift) * int8(b >> shift);
      }
    }
  }
  return mine;
}

template <class Integer>
WS_UNCHECKED Integer fetch_add(Integer* address, Integer value) {
  return (*address += value) - value;
}

}  // namespace ws::host
