// The quantised types of GGUF, as `Packed` formats. Each `Header` is the one that `quant_formats.py` writes.
#pragma once

#include "formats/packed.cuh"

namespace ws {

WS_DEVICE float half(uint32 bits) { return unpack<f16>(bits).low; }

// ---- How codes are stored

// Nibbles, with the first four codes of a word in its bytes' low halves. Any further bits are in the header.
template <int kWidth, int kZeroCode, bool kHasOffset>
struct Linear {
  static constexpr int kVec = 32, kSpan = 32, kBits = kWidth, kZero = kZeroCode;
  static constexpr bool kOffset = kHasOffset;

  WS_DEVICE static Octet octet(const uint128& codes, int i) {
    return {codes.word[i] & 0x0f0f0f0f, codes.word[i] >> 4 & 0x0f0f0f0f};
  }

  // Field f of each byte of `high` belongs above the codes of the f-th word of four.
  WS_DEVICE static Octet with_high_bits(Octet octet, uint32 high, int first_field) {
    constexpr int kHighBits = kBits - 4;
    constexpr uint32 kMask = ((1 << kHighBits) - 1) * 0x10101010u;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int shift = (first_field + i) * kHighBits - 4;
      octet.word[i] |= (shift < 0 ? high << -shift : high >> shift) & kMask;
    }
    return octet;
  }
};

// Nibbles in order, each an index into sixteen values that are held in four registers.
struct NonLinear {
  static constexpr int kVec = 32, kSpan = 32, kBits = 8, kZero = 128;
  static constexpr bool kOffset = false;

  WS_DEVICE static Octet octet(const uint128& codes, int i) {
    return look_up(Codebook::of({127, 104, 83, 65, 49, 35, 22, 10}, {1, 13, 25, 38, 53, 69, 89, 113}), codes.word[i],
                   kZero);
  }
};

// ---- Blocks of 32 weights

template <class Codes, int kVecs = 1>
struct HalfScaled : Codes {
  static constexpr int kBlockVecs = kVecs;
  using Header = uint16;
  uint32 scale;

  WS_DEVICE static HalfScaled of(const Header& header, int) { return {{}, header}; }
  WS_DEVICE Affine affine(int) const { return {half(scale)}; }
};

struct Bytes {
  static constexpr int kVec = 16, kSpan = 16, kBits = 8, kZero = 128;
  static constexpr bool kOffset = false;

  WS_DEVICE static Octet octet(const uint128& codes, int i) { return {codes.word[2 * i], codes.word[2 * i + 1]}; }
};

using Q4_0 = HalfScaled<Linear<4, 8, false>>;
using IQ4_NL = HalfScaled<NonLinear>;
using Q8_0 = HalfScaled<Bytes, 2>;

struct Q4_1 : Linear<4, 0, true> {
  static constexpr int kBlockVecs = 1;
  using Header = uint32;
  uint32 scale_and_offset;

  WS_DEVICE static Q4_1 of(const Header& header, int) { return {{}, header}; }
  WS_DEVICE Affine affine(int) const { return {half(scale_and_offset), unpack<f16>(scale_and_offset).high}; }
};

struct Q5_0 : Linear<5, 16, false> {
  static constexpr int kBlockVecs = 1;
  struct Header {
    uint16 high[2], scale;
  };
  uint32 high[2], scale;

  WS_DEVICE static Q5_0 of(const Header& header, int) { return {{}, {header.high[0], header.high[1]}, header.scale}; }
  WS_DEVICE Affine affine(int) const { return {half(scale)}; }
  WS_DEVICE Octet octet(const uint128& codes, int i) const {
    return with_high_bits(Linear::octet(codes, i), high[0] | high[1] << 16, 2 * i);
  }
};

// E2M1 values, doubled to make them whole, and a power of two, halved to make up for it.
struct MXFP4 {
  static constexpr int kVec = 32, kSpan = 32, kBits = 5, kZero = 16, kBlockVecs = 1;
  static constexpr bool kOffset = false;
  using Header = uint8;
  uint32 exponent;

  WS_DEVICE static MXFP4 of(const Header& header, int) { return {header}; }
  WS_DEVICE Affine affine(int) const { return {as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23)}; }
  WS_DEVICE static Octet octet(const uint128& codes, int i) {
    constexpr uint32 kSigns = 0x88888888;  // a codebook has its negative half first
    return look_up(Codebook::of({0, 1, 2, 3, 4, 6, 8, 12}, {0, 1, 2, 3, 4, 6, 8, 12}), codes.word[i] ^ kSigns, kZero);
  }
};

// ---- Blocks of 256, whose vectors scale the block's scale by a small integer

struct IQ4_XS : NonLinear {
  static constexpr int kBlockVecs = 8;
  struct Header {
    uint16 scale;
    int8 factor[8];
  };
  uint32 scale;
  int factor;

  WS_DEVICE static IQ4_XS of(const Header& header, int vec) { return {{}, header.scale, header.factor[vec]}; }
  WS_DEVICE Affine affine(int) const { return {half(scale) * factor}; }
};

struct Q4_K : Linear<4, 0, true> {
  static constexpr int kBlockVecs = 8;
  struct Header {
    uint32 scales;      // of the scale and of the minimum
    uint16 factors[8];  // a byte for each
  };
  uint32 scales, factors;

  WS_DEVICE static Q4_K of(const Header& header, int vec) { return {{}, header.scales, header.factors[vec]}; }
  WS_DEVICE Affine affine(int) const {
    return {half(scales) * extract_bits(factors, 0, 8), -(unpack<f16>(scales).high * extract_bits(factors, 8, 8))};
  }
};

struct Q6_K : Linear<6, 32, false> {
  static constexpr int kBlockVecs = 8, kSpan = 16;
  struct Header {
    uint32 high[8][2];
    int8 factor[8][2];
    uint16 scale, padding;
  };
  uint32 high[2], scale;
  int factor[2];

  WS_DEVICE static Q6_K of(const Header& header, int vec) {
    return {
        {}, {header.high[vec][0], header.high[vec][1]}, header.scale, {header.factor[vec][0], header.factor[vec][1]}};
  }
  WS_DEVICE Affine affine(int span) const { return {half(scale) * factor[span]}; }
  WS_DEVICE Octet octet(const uint128& codes, int i) const {
    return with_high_bits(Linear::octet(codes, i), high[i / 2], i % 2 * 2);
  }
};

// A four-bit format with a fifth bit.
template <class FourBit>
struct FiveBit : Linear<5, 0, true> {
  static constexpr int kBlockVecs = FourBit::kBlockVecs;
  struct Header {
    uint32 high[kBlockVecs];
    typename FourBit::Header rest;
  };
  uint32 high;
  FourBit rest;

  WS_DEVICE static FiveBit of(const Header& header, int vec) {
    return {{}, header.high[vec], FourBit::of(header.rest, vec)};
  }
  WS_DEVICE Affine affine(int span) const { return rest.affine(span); }
  WS_DEVICE Octet octet(const uint128& codes, int i) const {
    return with_high_bits(Linear::octet(codes, i), high, 2 * i);
  }
};

using Q5_1 = FiveBit<Q4_1>;
using Q5_K = FiveBit<Q4_K>;

}  // namespace ws
