// The weight formats, as the CPU reads them. They are the two planes of `formats/quant_formats.py`, unchanged.
//
// A reader takes a row a chunk of 256 weights at a time: one block of the K-quants, or eight of the older types.
#pragma once

#include "simd.h"

namespace ws::cpu {

constexpr int kChunk = 256;

// ---- Integer formats, whose weights are scale * (code - kZero) + offset. A reader has:
//
//   kBlock                        the weights that share a header
//   kCodeBytes, kHeaderBytes      of a chunk
//   kBits, kZero                  of the unsigned codes
//   kSpan                         how many consecutive weights share a scale
//   kOffset                       whether there is an offset at all
//   kAlternating                  the order of an octet: see `Octets`
//   octets(codes, headers, step)  the codes of one step
//   affine(headers, i)            the scales and offsets of spans 8i to 8i + 7

constexpr int kStep = 8 * kLanes, kSteps = kChunk / kStep;

// A step's codes, a byte each. Lane i has weights 8i to 8i + 7: the first four in `half[0]`, or if the format is
// alternating, the even ones.
struct Octets {
  Words half[2];
};

// From a step's bytes in order.
template <bool kAlternating = false>
WS_INLINE Octets octets_of(const void* bytes) {
  using Unit = std::conditional_t<kAlternating, Bytes, Words>;
  const Unit a = load<Unit>(bytes), b = load<Unit>(static_cast<const Unit*>(bytes) + 1);
  return {Words(shuffle<every_other<0>>(a, b)), Words(shuffle<every_other<1>>(a, b))};
}

struct Affine {
  Float8 scale, offset = {};
};

using Plane = const uint8_t*;

WS_INLINE float half_at(Plane address) { return half_to_float(load<uint16_t>(address)); }

// One field of successive headers, for eight spans. Each header serves kSpans of them.
template <class T, int kStride, int kSpans = 1>
WS_INLINE Vector<T, 8> fields(Plane first) {
  Vector<T, 8> values;
  WS_UNROLL for (int i = 0; i < 8; ++i) values[i] = load<T>(first + i / kSpans * kStride);
  return values;
}

template <int kStride, int kSpans = 1>
WS_INLINE Float8 halves_at(Plane first) {
  const auto halves = fields<uint16_t, kStride, kSpans>(first);
  return load_halves<8>(&halves);
}

// The bits of an E4M3 number, moved to their places in an FP16 one, are 1/256 of it.
template <int kCount>
WS_INLINE Vector<float, kCount> load_e4m3(Plane first) {
  using Shorts = Vector<int16_t, kCount>;
  const Shorts moved = __builtin_convertvector(load<Vector<int8_t, kCount>>(first), Shorts) * 128 & ~0x4000;
  const Shorts halves = moved | ((moved & 0x3f80) + 0x80 & 0x4000);  // NaN stays NaN
  return load_halves<kCount>(&halves) * 256;
}

// A word holds fields of kBits bits for several octets, where field f of each byte belongs to the f-th four weights.
// Gives each lane of a step its word, shifted so that the lane's two fields are the lowest.
template <int kBits, int kStride = 4>
WS_INLINE Words fields_of_step(Plane words, int step) {
  constexpr int kOctets = 4 / kBits;  // to a word
  const int first = step * kLanes / kOctets;
  words += first / 8 * 8 * kStride;
  const Float8 eight = kStride == 4 ? load<Float8>(words) : bit_cast<Float8>(fields<uint32_t, kStride>(words));
  return Words(repeat<kOctets>(eight, first % 8)) >> kLaneIndex % kOctets * (2 * kBits);
}

// Puts those fields above the kLow bits of the codes.
template <int kLow, int kBits>
WS_INLINE Octets with_high_bits(Octets low, Words high) {
  constexpr uint32_t kMask = ((1 << kBits) - 1 << kLow) * 0x01010101u;
  return {low.half[0] | high << kLow & kMask, low.half[1] | high << (kLow - kBits) & kMask};
}

template <int kWeights, int kHeader, int kWidth, int kZeroCode, int kSpanWeights = 32>
struct Nibbles {
  static constexpr int kBlock = kWeights, kCodeBytes = kChunk / 2, kHeaderBytes = kChunk / kBlock * kHeader;
  static constexpr int kBits = kWidth, kZero = kZeroCode, kSpan = kSpanWeights;
  static constexpr bool kOffset = kZero == 0, kAlternating = false;

  WS_INLINE static Octets octets(Plane codes, Plane, int step) {
    const Words words = load<Words>(codes + step * kVectorBytes);
    return {words & 0x0f0f0f0f, words >> 4 & 0x0f0f0f0f};
  }
};

// Nibbles in order, each an index into sixteen values.
template <int kWeights, int kHeader, int kWidth, int... kValues>
struct Codebook : Nibbles<kWeights, kHeader, kWidth, 1 << (kWidth - 1)> {
  static constexpr bool kAlternating = true;

  WS_INLINE static Octets octets(Plane codes, Plane headers, int step) {
    static constexpr uint8_t kTable[16] = {kValues + Codebook::kZero...};
    const Octets indices = Codebook::Nibbles::octets(codes, headers, step);
    return {look_up(kTable, indices.half[0]), look_up(kTable, indices.half[1])};
  }
};

template <int kWeights, int kHeader>
using NonLinear =
    Codebook<kWeights, kHeader, 8, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

// Five bits: the fifth ones of each 32 weights are a word, and those words lie kStride bytes apart.
template <int kWeights, int kHeader, int kZeroCode, int kStride = kHeader>
struct FiveBit : Nibbles<kWeights, kHeader, 5, kZeroCode> {
  WS_INLINE static Octets octets(Plane codes, Plane headers, int step) {
    const Octets low = FiveBit::Nibbles::octets(codes, headers, step);
    return with_high_bits<4, 1>(low, fields_of_step<1, kStride>(headers, step));
  }
};

struct Q4_0 : Nibbles<32, 2, 4, 8> {
  WS_INLINE static Affine affine(Plane headers, int) { return {load_halves<8>(headers)}; }
};

struct Q4_1 : Nibbles<32, 4, 4, 0> {
  WS_INLINE static Affine affine(Plane headers, int) { return {halves_at<4>(headers), halves_at<4>(headers + 2)}; }
};

struct Q5_0 : FiveBit<32, 6, 16> {
  WS_INLINE static Affine affine(Plane headers, int) { return {halves_at<6>(headers + 4)}; }
};

struct Q5_1 : FiveBit<32, 8, 0> {
  WS_INLINE static Affine affine(Plane headers, int) { return {halves_at<8>(headers + 4), halves_at<8>(headers + 6)}; }
};

struct Q8_0 {
  static constexpr int kBlock = 32, kCodeBytes = kChunk, kHeaderBytes = 16, kBits = 8, kZero = 128, kSpan = 32;
  static constexpr bool kOffset = false, kAlternating = false;

  WS_INLINE static Octets octets(Plane codes, Plane, int step) { return octets_of(codes + step * kStep); }
  WS_INLINE static Affine affine(Plane headers, int) { return {load_halves<8>(headers)}; }
};

struct IQ4_NL : NonLinear<32, 2> {
  WS_INLINE static Affine affine(Plane headers, int) { return {load_halves<8>(headers)}; }
};

struct IQ4_XS : NonLinear<256, 10> {
  WS_INLINE static Affine affine(Plane header, int) {
    return {half_at(header) * to_float8(load_widened<int8_t, 8>(header + 2))};
  }
};

// The values are doubled to make them whole, and the scales are halved to make up for it.
template <int kWeights, int kHeader>
using E2M1 = Codebook<kWeights, kHeader, 5, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

struct MXFP4 : E2M1<32, 1> {
  WS_INLINE static Affine affine(Plane headers, int) {
    const Int8 exponents = load_widened<uint8_t, 8>(headers);
    return {Float8(exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23)};
  }
};

struct NVFP4 : E2M1<256, 20> {
  static constexpr int kSpan = 16;

  WS_INLINE static Affine affine(Plane header, int i) {
    return {load<float>(header) * load_e4m3<8>(header + 4 + 8 * i)};
  }
};

// The header is the scale in FP32, with the zero point in its four lowest bits.
template <int kGroup>
struct INT4 : Nibbles<kGroup, 4, 4, 0> {
  WS_INLINE static Affine affine(Plane headers, int) {
    const Int8 words = fields<int32_t, 4, kGroup / 32>(headers);
    return {Float8(words & ~15), -Float8(words & ~15) * to_float8(words & 15)};
  }
};

using INT4_G32 = INT4<32>;
using INT4_G64 = INT4<64>;
using INT4_G128 = INT4<128>;

// Two FP16 scales, and a pair of factors for each span: of the scale, and of the minimum.
template <int kFactorBits>
WS_INLINE Affine scales_and_minima(Plane scales, Int8 pairs) {
  const Float8 factors = to_float8(pairs & (1 << kFactorBits) - 1), minima = to_float8(pairs >> kFactorBits);
  const auto [scale, minimum] = broadcast_halves(scales);
  return {scale * factors, -(minimum * minima)};
}

struct Q4_K : Nibbles<256, 20, 4, 0> {
  WS_INLINE static Affine affine(Plane header, int) {
    return scales_and_minima<8>(header, load_widened<uint16_t, 8>(header + 4));
  }
};

struct Q5_K : FiveBit<256, 52, 0, 4> {
  WS_INLINE static Affine affine(Plane header, int i) { return Q4_K::affine(header + 32, i); }
};

struct Q6_K : Nibbles<256, 84, 6, 32, 16> {
  WS_INLINE static Octets octets(Plane codes, Plane header, int step) {
    return with_high_bits<4, 2>(Nibbles::octets(codes, header, step), fields_of_step<2>(header, step));
  }
  WS_INLINE static Affine affine(Plane header, int i) {
    return {half_at(header + 80) * to_float8(load_widened<int8_t, 8>(header + 64 + 8 * i))};
  }
};

template <int kWeights, int kHeader, int kWidth, int kZeroCode, int kSpanWeights = 16>
struct TwoBit : Nibbles<kWeights, kHeader, kWidth, kZeroCode, kSpanWeights> {
  static constexpr int kCodeBytes = kChunk / 4;

  WS_INLINE static Octets octets(Plane codes, Plane, int step) {
    const Words words = fields_of_step<2>(codes, step);
    return {words & 0x03030303, words >> 2 & 0x03030303};
  }
};

struct Q2_0 : TwoBit<64, 2, 2, 1, 32> {
  WS_INLINE static Affine affine(Plane headers, int) { return {halves_at<2, 2>(headers)}; }
};

struct Q2_K : TwoBit<256, 20, 2, 0> {
  WS_INLINE static Affine affine(Plane header, int i) {
    return scales_and_minima<4>(header, load_widened<uint8_t, 8>(header + 4 + 8 * i));
  }
};

struct Q3_K : TwoBit<256, 48, 3, 4> {
  WS_INLINE static Octets octets(Plane codes, Plane header, int step) {
    return with_high_bits<2, 1>(TwoBit::octets(codes, header, step), fields_of_step<1>(header, step));
  }
  WS_INLINE static Affine affine(Plane header, int i) {
    constexpr Int8 kSpans = {0, 1, 2, 3, 4, 5, 6, 7};
    const Int8 low = load<int32_t>(header + 32 + 4 * i) >> 4 * kSpans & 15;
    const Int8 high = int32_t{load<uint16_t>(header + 40 + 2 * i)} >> 2 * kSpans & 3;
    return {half_at(header + 44) * to_float8((low | high << 4) - 32)};
  }
};

// A bit is a sign: the codes are 0 and 2.
struct Q1_0 : Nibbles<128, 2, 2, 1> {
  static constexpr int kCodeBytes = kChunk / 8;

  WS_INLINE static Octets octets(Plane codes, Plane, int step) {
    return with_high_bits<1, 1>({}, fields_of_step<1>(codes, step));
  }
  WS_INLINE static Affine affine(Plane headers, int) { return {halves_at<2, 4>(headers)}; }
};

// ---- Formats of floats. `floats(codes, headers, i)` gives weights i to i + kLanes - 1 of a row.

template <int kBytes>
struct Dense {
  static constexpr int kBlock = 1, kCodeBytes = kChunk * kBytes, kHeaderBytes = 0;
};

struct F32 : Dense<4> {
  WS_INLINE static Floats floats(Plane codes, Plane, size_t i) { return load<Floats>(codes + 4 * i); }
};

struct F16 : Dense<2> {
  WS_INLINE static Floats floats(Plane codes, Plane, size_t i) { return load_halves(codes + 2 * i); }
};

struct BF16 : Dense<2> {
  WS_INLINE static Floats floats(Plane codes, Plane, size_t i) {
    return Floats(Words(load_widened<uint16_t>(codes + 2 * i)) << 16);
  }
};

struct FP8_BLOCK {
  static constexpr int kBlock = 128, kCodeBytes = kChunk, kHeaderBytes = 8;

  WS_INLINE static Floats floats(Plane codes, Plane headers, size_t i) {
    return load_e4m3<kLanes>(codes + i) * load<float>(headers + i / kBlock * 4);
  }
};

}  // namespace ws::cpu
