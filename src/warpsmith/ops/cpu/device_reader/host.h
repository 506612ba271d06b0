// The primitives that the GPU's readers use, for one CPU thread.
#pragma once

namespace ws {

WS_DEVICE float as_float(uint32 bits) { return __builtin_bit_cast(float, bits); }
WS_DEVICE uint32 as_bits(float value) { return __builtin_bit_cast(uint32, value); }
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count) { return word >> first & (1u << count) - 1; }
WS_DEVICE uint128 load_streaming(const uint128* address) { return *address; }

WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  const uint64 bytes = uint64{high} << 32 | low;
  uint32 word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

WS_DEVICE Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero) {
  Octet octet;
  for (int i = 0; i < 2; ++i, nibbles >>= 16) {
    const uint32 positive = permute_bytes(0xff00, 0, nibbles >> 3 & 0x1111);
    octet.word[i] = zero * 0x01010101 +
                    (permute_bytes(book.positive.word[0], book.positive.word[1], nibbles) & positive) -
                    (permute_bytes(book.negative.word[0], book.negative.word[1], nibbles) & ~positive);
  }
  return octet;
}

template <int kBits>
constexpr float kByteBase = 0.0f;

template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index) {
  return static_cast<int>(word >> 8 * index & 0xff);
}

// A float of so many bits of exponent and of mantissa, which is not infinite or NaN.
template <int kExponent, int kMantissa>
WS_DEVICE float finite_float(uint32 bits) {
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  const uint32 size = extract_bits(bits, 0, kExponent + kMantissa);
  const float value = size >> kMantissa ? as_float((size << (23 - kMantissa)) + (127 - kBias << 23))
                                        : size * as_float(128 - kBias - kMantissa << 23);
  return as_float(as_bits(value) | bits >> (kExponent + kMantissa) << 31);
}

WS_DEVICE Pair unpack_e4m3(uint32 bits) {
  const auto widen = [](uint32 byte) { return (byte & 0x7f) == 0x7f ? __builtin_nanf("") : finite_float<4, 3>(byte); };
  return {widen(bits), widen(bits >> 8)};
}

template <class Element>
WS_DEVICE Pair unpack(uint32 bits) {
  if constexpr (kSame<Element, bf16>) return {as_float(bits << 16), as_float(bits & 0xffff0000)};
  const auto widen = [](uint32 half) {
    return (half & 0x7c00) == 0x7c00 ? __builtin_nanf("") : finite_float<5, 10>(half);
  };
  return {widen(bits), widen(bits >> 16)};
}

}  // namespace ws
