// The GGUF types of under four bits, as `Packed` formats. Each `Header` is the one that `low_bit.py` writes.
//
// A vector keeps its 32 weights, so that it takes no more registers than others once decoded, and has 8 bytes of codes.
// Fields that vectors share stay as they were loaded until they are used, so that `of` waits for no load.
#pragma once

#include "formats/gguf.cuh"

namespace ws {

struct alignas(8) Narrow {
  uint32 word[2];
};

// Through L1, like the headers, which in these formats are a quarter to a half of the bytes.
WS_DEVICE Narrow load_streaming(const Narrow* address) { return *address; }

// ---- Two bits a code: field f of each byte of a word belongs to the f-th four of its 16 weights

template <int kWidth, int kZeroCode, bool kHasOffset>
struct TwoBit {
  static constexpr int kVec = 32, kSpan = 16, kBlockVecs = 8, kBits = kWidth, kZero = kZeroCode;
  static constexpr bool kOffset = kHasOffset;

  WS_DEVICE static Octet octet(const Narrow& codes, int i) {
    const uint32 fields = codes.word[i / 2] >> i % 2 * 4;
    return {fields & 0x03030303, fields >> 2 & 0x03030303};
  }
};

struct Q2_K : TwoBit<2, 0, true> {
  struct Header {
    uint32 scales;      // of the scale and of the minimum
    uint16 factors[8];  // a nibble for each, for each span
  };
  uint32 scales, factors;

  WS_DEVICE static Q2_K of(const Header& header, int vec) { return {{}, header.scales, header.factors[vec]}; }
  WS_DEVICE Affine affine(int span) const {
    return {half(scales) * extract_bits(factors, 8 * span, 4),
            -(unpack<f16>(scales).high * extract_bits(factors, 8 * span + 4, 4))};
  }
};

struct Q3_K : TwoBit<3, 4, false> {
  struct Header {
    uint32 third_bits[8];  // bit f of each byte belongs to the f-th four of the vector's weights
    uint8 factor_lows[8];  // of each span's six bits: four here,
    uint32 factor_highs;   // and two here
    uint16 scale, padding;
  };
  uint32 third_bits, factor_lows, factor_highs, scale;
  int vec;

  WS_DEVICE static Q3_K of(const Header& header, int vec) {
    return {{}, header.third_bits[vec], header.factor_lows[vec], header.factor_highs, header.scale, vec};
  }
  WS_DEVICE Affine affine(int span) const {
    const int factor = extract_bits(factor_lows, 4 * span, 4) | extract_bits(factor_highs, 4 * vec + 2 * span, 2) << 4;
    return {half(scale) * (factor - 32)};
  }
  WS_DEVICE Octet octet(const Narrow& codes, int i) const {
    Octet octet = TwoBit::octet(codes, i);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int shift = 2 * i + j - 2;
      octet.word[j] |= (shift < 0 ? third_bits << -shift : third_bits >> shift) & 0x04040404;
    }
    return octet;
  }
};

// ---- A byte for four weights, which names a point of a grid

// The bytes of kSizes are the eight sizes that a weight may have, and each of kPoints names four of them by nibbles.
// The host spells both out from the `gguf` package. At two bytes a point, a table is at most eight lines of L1.
template <uint64 kSizes, uint16... kPoints>
struct Grid {
  // Two points, with a sign above each nibble, are a word of codes into sixteen values, as in IQ4_NL.
  WS_DEVICE static Octet octet(uint32 first, uint32 second, uint32 signs, uint32 zero) {
    static const uint16 points[] = {kPoints...};
    constexpr Octet kOctet = {static_cast<uint32>(kSizes), static_cast<uint32>(kSizes >> 32)};
    return look_up({kOctet, kOctet}, permute_bytes(points[first], points[second], 0x5410) | (signs & 0x88888888), zero);
  }
};

// In a word of signs, bit 4j + i is set if weight 8i + j is positive.
template <class Points, int kWidth>
struct OnGrid {
  static constexpr int kVec = 32, kSpan = 32, kBlockVecs = 8, kBits = kWidth, kZero = 1 << (kWidth - 1);
  static constexpr bool kOffset = false;

  WS_DEVICE static Octet signed_points(const Narrow& codes, uint32 ninth_bits, uint32 signs, int i) {
    const auto index = [&](int point) {
      return extract_bits(codes.word[point / 4], point % 4 * 8, 8) | (ninth_bits << (8 - point) & 0x100);
    };
    return Points::octet(index(2 * i), index(2 * i + 1), signs << (3 - i), kZero);
  }
};

template <class Points>
struct IQ3_S : OnGrid<Points, 5> {
  struct Header {
    uint32 signs[8];
    uint8 ninth_bits[8];  // of the points' indices
    uint32 factors;       // a nibble a vector
    uint16 scale, padding;
  };
  uint32 signs, ninth_bits, factors, scale;
  int vec;

  WS_DEVICE static IQ3_S of(const Header& header, int vec) {
    return {{}, header.signs[vec], header.ninth_bits[vec], header.factors, header.scale, vec};
  }
  WS_DEVICE Affine affine(int) const { return {half(scale) * (2 * extract_bits(factors, 4 * vec, 4) + 1)}; }
  WS_DEVICE Octet octet(const Narrow& codes, int i) const { return this->signed_points(codes, ninth_bits, signs, i); }
};

// An even number of each eight weights are positive, which frees the top nibble of the signs for a factor.
template <class Points>
struct IQ3_XXS : OnGrid<Points, 7> {
  struct Header {
    uint32 signs_and_factor[8];
    uint16 scale, padding;
  };
  uint32 signs_and_factor, scale;

  WS_DEVICE static IQ3_XXS of(const Header& header, int vec) {
    return {{}, header.signs_and_factor[vec], header.scale};
  }
  WS_DEVICE Affine affine(int) const { return {half(scale) * (0.25f + 0.5f * (signs_and_factor >> 28))}; }
  WS_DEVICE Octet octet(const Narrow& codes, int i) const {
    uint32 parities = signs_and_factor ^ signs_and_factor << 16;  // in the end, the top nibble is the sum of all
    parities ^= parities << 8;
    parities ^= parities << 4;
    return this->signed_points(codes, 0, signs_and_factor ^ (parities & 0xf0000000), i);
  }
};

}  // namespace ws
