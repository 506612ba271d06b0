// The primitives on the CPU. Bit for bit as on the GPU, except for the last bits of `mma`'s sums and of the
// special functions, which the hardware does not specify.
#pragma once

#include "host_parts.h"

namespace ws {

// ---- Bits and numbers

WS_DEVICE float as_float(uint32 bits) { return __builtin_bit_cast(float, bits); }
WS_DEVICE uint32 as_bits(float value) { return __builtin_bit_cast(uint32, value); }
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count) { return word >> first & (1u << count) - 1; }

WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  if (selector & 0x8888) emulator::fail("permute_bytes has the selector %#x, with bit 3 set", selector);
  const uint64 bytes = uint64{high} << 32 | low;
  uint32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

WS_UNCHECKED Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero) {
  Octet octet = {};
  for (int i = 0; i < 8; ++i) {
    const uint32 index = nibbles >> 4 * i & 15;
    const uint32 size = (index < 8 ? book.negative : book.positive).word[index / 4 % 2] >> index % 4 * 8 & 0xff;
    const uint32 sum = index < 8 ? zero - size : zero + size;
    if (size > 127 || sum > 255) emulator::fail("look_up has the size %u about the zero %u", size, zero);
    octet.word[i / 4] |= sum << i % 4 * 8;
  }
  return octet;
}

WS_DEVICE int dp4a(uint32 a, uint32 b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8>(a >> shift) * static_cast<int8>(b >> shift);
  return sum;
}

template <int kBits>
constexpr float kByteBase = 256.0f;

template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index) {
  const uint32 byte = word >> 8 * index & 0xff;
  if (byte >> kBits) emulator::fail("raised_byte has %u, which is more than %d bits", byte, kBits);
  return kByteBase<kBits> + byte;
}

template <class Element>
WS_DEVICE uint32 pack(float low, float high) {
  return host::narrow<Element>(low) | host::narrow<Element>(high) << 16;
}

template <class Element>
WS_DEVICE Pair unpack(uint32 bits) {
  if constexpr (kSame<Element, bf16>) {
    return {as_float(bits << 16), as_float(bits & 0xffff0000)};
  } else {
    return {host::widen_half(bits & 0xffff), host::widen_half(bits >> 16)};
  }
}

WS_UNCHECKED Pair unpack_e4m3(uint32 bits) {
  const auto widen = [](uint32 byte) {
    return (byte & 0x7f) == 0x7f ? as_float(~host::kSign)
                                 : host::widen_half((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
  };
  return {widen(bits), widen(bits >> 8)};
}

WS_UNCHECKED uint32 fma_bf16(uint32 a, uint32 b, uint32 c) {
  const Pair x = unpack<bf16>(a), y = unpack<bf16>(b), z = unpack<bf16>(c);
  return pack<bf16>(double{x.low} * y.low + z.low, double{x.high} * y.high + z.high);
}

WS_DEVICE float fast_exp2(float x) { return host::flush(__builtin_exp2f(host::flush(x))); }
WS_DEVICE float fast_log2(float x) { return __builtin_log2f(host::flush(x)); }
WS_DEVICE float fast_rsqrt(float x) { return 1.0f / __builtin_sqrtf(host::flush(x)); }
WS_DEVICE float fast_reciprocal(float x) { return host::flush(1.0f / host::flush(x)); }

// ---- Warps

WS_DEVICE uint32 shuffle(uint32 value, int from_lane) { return host::shuffle(value, from_lane); }
WS_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask) { return host::shuffle(value, threadIdx.x ^ lane_mask); }
WS_DEVICE uint32 warp_max(uint32 value) { return host::warp_max(value); }
WS_DEVICE uint32 warp_total(uint32 value) {
  for (int mask = 1; mask < kWarp; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}
WS_DEVICE void sync_warp() { emulator::sync_warp(); }

template <class Element>
WS_DEVICE void mma(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  const host::Fragments result =
      host::mma<Element>({{sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; ++i) sums[i] = result.sums[i];
}

WS_DEVICE void imma(int (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  const auto result = host::imma({{sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; ++i) sums[i] = result.sums[i];
}

// ---- Blocks

// The line tells one barrier from another; a return address would not, since compilers duplicate calls.
WS_DEVICE void sync_block_at(int line) { emulator::sync_block(line); }
#define sync_block() sync_block_at(__LINE__)

WS_DEVICE void* dynamic_shared() { return emulator::dynamic_shared(); }

WS_DEVICE uint128 load_shared(const uint128* address) {
  const auto whole = *reinterpret_cast<const host::Whole*>(address);
  return {whole[0], whole[1], whole[2], whole[3]};
}
WS_DEVICE void store_shared(uint128* address, const uint128& words) {
  *reinterpret_cast<host::Whole*>(address) = host::Whole{words.word[0], words.word[1], words.word[2], words.word[3]};
}

// ---- Memory

WS_DEVICE uint128 load_streaming(const uint128* address) {
  emulator::check_global_read(address, sizeof(uint128), sizeof(uint128));
  return *address;
}

WS_DEVICE uint128 load_through_l1(const uint128* address) { return load_streaming(address); }

WS_DEVICE void prefetch(const void* address, uint32 bytes) {
  if (bytes % 16) emulator::fail("prefetch of %u bytes, which is no multiple of 16", bytes);
  emulator::check_global_read(address, bytes, 16);
}

WS_DEVICE uint32 atomic_add(uint32* address, uint32 value) {
  emulator::check_atomic(address, sizeof value);
  return host::fetch_add(address, value);
}
WS_DEVICE uint64 atomic_add(uint64* address, uint64 value) {
  emulator::check_atomic(address, sizeof value);
  return host::fetch_add(address, value);
}

WS_DEVICE void fence_device() { asm volatile("" ::: "memory"); }

// ---- Dependent launch

WS_DEVICE void pdl_wait_and_launch() { emulator::pdl_wait_and_launch(); }

}  // namespace ws
