// The primitives that the GPU's readers use, for one CPU thread.
#pragma once

#include "ops/cpu/simd.h"

namespace ws {

WS_DEVICE float as_float(uint32 bits) { return __builtin_bit_cast(float, bits); }
WS_DEVICE uint32 as_bits(float value) { return __builtin_bit_cast(uint32, value); }
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count) { return word >> first & (1u << count) - 1; }

WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  const uint64 bytes = uint64{high} << 32 | low;
  uint32 word = 0;
  WS_UNROLL for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

WS_DEVICE Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero) {
  const uint32 zeros = zero * 0x01010101;
  const cpu::Vector<uint32, 4> table = {zeros - book.negative.word[0], zeros - book.negative.word[1],
                                        zeros + book.positive.word[0], zeros + book.positive.word[1]};
  const cpu::Byte16 packed = cpu::Byte16(cpu::Vector<uint32, 4>{nibbles});
  const cpu::Byte16 indices = cpu::shuffle<cpu::zipped>(packed, packed >> 4) & 15;
  const cpu::Byte16 entries = cpu::look_up16(cpu::Byte16(table), indices);
  return cpu::load<Octet>(&entries);
}

template <int kBits>
constexpr float kByteBase = 0.0f;

template <class Element>
WS_DEVICE Pair unpack(uint32 bits) {
  if constexpr (kSame<Element, bf16>) return {as_float(bits << 16), as_float(bits & 0xffff0000)};
  return {cpu::half_to_float(bits), cpu::half_to_float(bits >> 16)};
}

}  // namespace ws
