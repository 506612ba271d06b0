// The GGUF types of under four bits, as `Packed` formats. Each `Header` is the one that `low_bit.py` writes.
//
// A vector keeps its 32 weights, so that it takes no more registers than others once decoded, and has 8 or 4 bytes of
// codes. Fields that vectors share stay as they were loaded until they are used, so that `of` waits for no load.
#pragma once

#include "formats/gguf.cuh"

namespace ws {

struct alignas(8) Narrow {
  uint32 word[2];
};

struct Narrowest {
  uint32 word;
};

// Through L1, like the headers, which in most of these formats are a quarter to a half of the bytes.
WS_DEVICE Narrow load_streaming(const Narrow* address) { return *address; }
WS_DEVICE Narrowest load_streaming(const Narrowest* address) { return *address; }
WS_DEVICE Narrow load_through_l1(const Narrow* address) { return *address; }
WS_DEVICE Narrowest load_through_l1(const Narrowest* address) { return *address; }

// ---- One bit a code: bit f of each byte belongs to the f-th four of the vector's weights

struct Signs {
  static constexpr int kVec = 32, kSpan = 32, kBits = 2, kZero = 1;
  static constexpr bool kOffset = false;

  WS_DEVICE static Octet octet(const Narrowest& codes, int i) {
    const uint32 fields = codes.word >> 2 * i;
    return {fields << 1 & 0x02020202, fields & 0x02020202};
  }
};

using Q1_0 = HalfScaled<Signs, 4>;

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

struct Q2_0 : HalfScaled<TwoBit<2, 1, false>, 2> {
  static constexpr int kSpan = 32;

  WS_DEVICE static Q2_0 of(const Header& header, int) { return {{{}, header}}; }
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

// ---- Grids, whose points are each the sizes of four or eight weights

// The bytes of kSizes are the sizes that a weight may have. Each of kPoints names four of them by nibbles, or eight by
// two bits each. The host spells both out from the `gguf` package. At two bytes a point, a table is 4 to 32 lines of
// L1.
template <uint64 kSizes, uint16... kPoints>
struct Grid {
  WS_DEVICE static uint32 point(uint32 index) {
    static const uint16 points[] = {kPoints...};
    return points[index];
  }

  // Eight nibbles that name sizes, with a sign above each, are a word of codes into sixteen values, as in IQ4_NL.
  WS_DEVICE static Octet signed_sizes(uint32 nibbles, uint32 signs, uint32 zero) {
    constexpr Octet kOctet = {static_cast<uint32>(kSizes), static_cast<uint32>(kSizes >> 32)};
    return look_up({kOctet, kOctet}, nibbles | (signs & 0x88888888), zero);
  }
};

// In a word of signs, bit 4j + i is set if weight 8i + j is positive. Where an even number of each eight weights are
// positive, the top nibble follows from the others, and holds another field. This puts the signs back in its place.
WS_DEVICE uint32 with_eighth_signs(uint32 word) {
  uint32 parities = word ^ word << 16;  // in the end, the top nibble is the sum of all
  parities ^= parities << 8;
  parities ^= parities << 4;
  return word ^ (parities & 0xf0000000);
}

// ---- A byte of codes for four weights

template <class Points, int kWidth>
struct OnGrid {
  static constexpr int kVec = 32, kSpan = 32, kBlockVecs = 8, kBits = kWidth, kZero = 1 << (kWidth - 1);
  static constexpr bool kOffset = false;

  WS_DEVICE static Octet signed_points(const Narrow& codes, uint32 ninth_bits, uint32 signs, int i) {
    const auto point = [&](int at) {
      return Points::point(extract_bits(codes.word[at / 4], at % 4 * 8, 8) | (ninth_bits << (8 - at) & 0x100));
    };
    return Points::signed_sizes(permute_bytes(point(2 * i), point(2 * i + 1), 0x5410), signs << (3 - i), kZero);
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
    return this->signed_points(codes, 0, with_eighth_signs(signs_and_factor), i);
  }
};

// ---- A byte of codes for eight weights. The header has the higher bits of each point's index.

template <class Points, int kWidth, int kScaled>
struct OnWideGrid {
  static constexpr int kVec = 32, kSpan = kScaled, kBlockVecs = 8, kBits = kWidth, kZero = 1 << (kWidth - 1);
  static constexpr bool kOffset = false;

  WS_DEVICE static Affine scaled(uint32 scale, uint32 factor) { return {half(scale) * (0.125f + 0.25f * factor)}; }

  // Weights 0 to 3 have the low half of each nibble of a point, and weights 4 to 7 the high half.
  WS_DEVICE static uint32 point(const Narrowest& codes, uint32 high_bits, int i) {
    return Points::point(extract_bits(codes.word, 8 * i, 8) | high_bits << 8);
  }
};

template <class Points, int kScaled>
struct IQ2 : OnWideGrid<Points, 7, kScaled> {
  WS_DEVICE static Octet signed_point(const Narrowest& codes, uint32 high_bits, uint32 signs, int i) {
    const uint32 fields = IQ2::point(codes, high_bits, i);
    return Points::signed_sizes((fields | fields << 14) & 0x33333333, signs << (3 - i), IQ2::kZero);
  }
};

template <class Points>
struct IQ2_XXS : IQ2<Points, 32> {
  using Header = typename IQ3_XXS<Points>::Header;
  uint32 signs_and_factor, scale;

  WS_DEVICE static IQ2_XXS of(const Header& header, int vec) {
    return {{}, header.signs_and_factor[vec], header.scale};
  }
  WS_DEVICE Affine affine(int) const { return this->scaled(scale, signs_and_factor >> 28); }
  WS_DEVICE Octet octet(const Narrowest& codes, int i) const {
    return this->signed_point(codes, 0, with_eighth_signs(signs_and_factor), i);
  }
};

template <class Points>
struct IQ2_XS : IQ2<Points, 16> {
  struct Header {
    uint32 signs_and_ninth_bits[8];
    uint8 factors[8];  // a nibble a span
    uint16 scale, padding;
  };
  uint32 signs_and_ninth_bits, factors, scale;

  WS_DEVICE static IQ2_XS of(const Header& header, int vec) {
    return {{}, header.signs_and_ninth_bits[vec], header.factors[vec], header.scale};
  }
  WS_DEVICE Affine affine(int span) const { return this->scaled(scale, extract_bits(factors, 4 * span, 4)); }
  WS_DEVICE Octet octet(const Narrowest& codes, int i) const {
    const uint32 ninth_bit = extract_bits(signs_and_ninth_bits, 28 + i, 1);
    return this->signed_point(codes, ninth_bit, with_eighth_signs(signs_and_ninth_bits), i);
  }
};

template <class Points>
struct IQ2_S : IQ2<Points, 16> {
  struct Header {
    uint32 signs[8];
    uint16 high_bits_and_factors[8];  // two bits a point, then a nibble a span
    uint16 scale, padding;
  };
  uint32 signs, high_bits_and_factors, scale;

  WS_DEVICE static IQ2_S of(const Header& header, int vec) {
    return {{}, header.signs[vec], header.high_bits_and_factors[vec], header.scale};
  }
  WS_DEVICE Affine affine(int span) const {
    return this->scaled(scale, extract_bits(high_bits_and_factors, 8 + 4 * span, 4));
  }
  WS_DEVICE Octet octet(const Narrowest& codes, int i) const {
    return this->signed_point(codes, extract_bits(high_bits_and_factors, 2 * i, 2), signs, i);
  }
};

// A point's weights are -1, 0 or 1, and all are then moved up or down by 1/8. Counted in eighths, they are integers.
template <class Points, int kScaled>
struct IQ1 : OnWideGrid<Points, 5, kScaled> {
  WS_DEVICE static Octet moved_point(const Narrowest& codes, uint32 high_bits, bool down, int i) {
    constexpr uint32 kUnmoved = 0x100800 + (IQ1::kZero - 8) * 0x010101;
    const uint32 fields = IQ1::point(codes, high_bits, i), values = down ? kUnmoved - 0x010101 : kUnmoved + 0x010101;
    return {permute_bytes(values, 0, fields & 0x3333), permute_bytes(values, 0, fields >> 2 & 0x3333)};
  }
};

template <class Points>
struct IQ1_S : IQ1<Points, 32> {
  struct Header {
    uint16 fields[8];  // three high bits a point, three bits of factor, and whether to move down
    uint16 scale;
  };
  uint32 fields, scale;

  WS_DEVICE static IQ1_S of(const Header& header, int vec) { return {{}, header.fields[vec], header.scale}; }
  WS_DEVICE Affine affine(int) const { return this->scaled(scale, extract_bits(fields, 12, 3)); }
  WS_DEVICE Octet octet(const Narrowest& codes, int i) const {
    return this->moved_point(codes, extract_bits(fields, 3 * i, 3), fields & 0x8000, i);
  }
};

template <class Points>
struct IQ1_M : IQ1<Points, 16> {
  struct Header {
    uint16 fields[8];  // for each point, three high bits and whether to move down
    uint8 factors[8];  // a nibble a span
    uint16 scale;
  };
  uint32 fields, factors, scale;

  WS_DEVICE static IQ1_M of(const Header& header, int vec) {
    return {{}, header.fields[vec], header.factors[vec], header.scale};
  }
  WS_DEVICE Affine affine(int span) const { return this->scaled(scale, extract_bits(factors, 4 * span, 4)); }
  WS_DEVICE Octet octet(const Narrowest& codes, int i) const {
    return this->moved_point(codes, extract_bits(fields, 4 * i, 3), fields & 8 << 4 * i, i);
  }
};

}  // namespace ws
