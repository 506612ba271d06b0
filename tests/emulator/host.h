// The primitives on the CPU. Bit for bit as on the GPU, except for the last bits of `mma`'s sums and of the
// special functions, which the hardware does not specify.
#pragma once

// For the emulator's own work, which is no access by the kernel.
#define WS_UNCHECKED [[gnu::noinline, gnu::no_sanitize("thread", "undefined")]] inline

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

WS_DEVICE int dot_bytes(uint32 a, uint32 b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8>(a >> shift) * static_cast<int8>(b >> shift);
  return sum;
}

template <int kBits>
constexpr float kByteBase = kBits < 8 ? 128.0f : 32768.0f;

template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index) {
  const uint32 byte = word >> 8 * index & 0xff;
  if (byte >> kBits) emulator::fail("raised_byte has %u, which is more than %d bits", byte, kBits);
  return kByteBase<kBits> + byte;
}

namespace host {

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

}  // namespace host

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
    return (byte & 0x7f) == 0x7f ? as_float(~host::kSign) : host::widen_half((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
  };
  return {widen(bits), widen(bits >> 8)};
}

WS_DEVICE float fast_exp2(float x) { return host::flush(__builtin_exp2f(host::flush(x))); }
WS_DEVICE float fast_log2(float x) { return __builtin_log2f(host::flush(x)); }
WS_DEVICE float fast_rsqrt(float x) { return 1.0f / __builtin_sqrtf(host::flush(x)); }
WS_DEVICE float fast_reciprocal(float x) { return host::flush(1.0f / host::flush(x)); }

// ---- Warps

namespace host {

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

}  // namespace host

WS_DEVICE uint32 shuffle(uint32 value, int from_lane) { return host::shuffle(value, from_lane); }
WS_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask) {
  return host::shuffle(value, threadIdx.x ^ lane_mask);
}
WS_DEVICE uint32 warp_max(uint32 value) { return host::warp_max(value); }
WS_DEVICE void sync_warp() { emulator::sync_warp(); }

template <class Element>
WS_DEVICE void mma(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  const host::Fragments result =
      host::mma<Element>({{sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; ++i) sums[i] = result.sums[i];
}

// ---- Blocks

// The line tells one barrier from another; a return address would not, since compilers duplicate calls.
WS_DEVICE void sync_block_at(int line) { emulator::sync_block(line); }
#define sync_block() sync_block_at(__LINE__)

WS_DEVICE void* dynamic_shared() { return emulator::dynamic_shared(); }

// ---- Memory

WS_DEVICE Words load_once(const Words* address) {
  emulator::check_global_read(address, sizeof(Words), sizeof(Words));
  return *address;
}

WS_DEVICE uint32 load_fresh(const uint32* address) {
  emulator::check_global_read(address, sizeof(uint32), sizeof(uint32));
  return *address;
}

WS_DEVICE void prefetch(const void* address, uint32 bytes) {
  if (bytes % 16) emulator::fail("prefetch of %u bytes, which is no multiple of 16", bytes);
  emulator::check_global_read(address, bytes, 16);
}

namespace host {

template <class Integer>
WS_UNCHECKED Integer fetch_add(Integer* address, Integer value) {
  return (*address += value) - value;
}

}  // namespace host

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

WS_DEVICE void wait_for_inputs() { emulator::wait_for_inputs(); }

}  // namespace ws

#undef WS_UNCHECKED
