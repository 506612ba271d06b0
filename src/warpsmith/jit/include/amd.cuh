// The primitives on AMD GPUs from RDNA2 on, in waves of 32. None needs a matrix unit or BF16 arithmetic.
#pragma once

namespace ws {

namespace amd {

using Whole = uint32 __attribute__((vector_size(sizeof(uint128))));

// v_perm_b32. Its selectors are whole bytes, and it takes the high word first.
WS_DEVICE uint32 pick_bytes(uint32 low, uint32 high, uint32 selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

// A move whose DPP control is row_xmask: within each 16 lanes, and with no trip through LDS.
template <int kMask>
WS_DEVICE uint32 row_xor(uint32 value) {
  constexpr int kRowXmask = 0x160, kEveryRow = 0xf, kEveryBank = 0xf;
  return __builtin_amdgcn_update_dpp(0u, value, kRowXmask + kMask, kEveryRow, kEveryBank, true);
}

WS_DEVICE uint32 other_row(uint32 value) {
  return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
}

template <class Element>
WS_DEVICE uint32 narrow(float value) {
  if constexpr (kSame<Element, bf16>) {
    const uint32 bits = as_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
    return __builtin_bit_cast(uint16, static_cast<_Float16>(value));
  }
}

WS_DEVICE float widen_half(uint16 bits) { return static_cast<float>(__builtin_bit_cast(_Float16, bits)); }

}  // namespace amd

// ---- Bits and numbers

WS_DEVICE float as_float(uint32 bits) { return __builtin_bit_cast(float, bits); }
WS_DEVICE uint32 as_bits(float value) { return __builtin_bit_cast(uint32, value); }
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count) { return __builtin_amdgcn_ubfe(word, first, count); }

WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  const uint32 pairs = (selector | selector << 8) & 0x00ff00ff;  // all this folds away for a constant selector
  return amd::pick_bytes(low, high, (pairs | pairs << 4) & 0x07070707);
}

// Four weights at a time. A field extract moves the odd nibbles down, and a permute gives each nibble a byte. Its low
// three bits then pick from both halves of the book, which are immediates, and its top bit picks between the two.
WS_DEVICE Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero) {
  const uint32 zeros = zero * 0x01010101;
  Octet octet;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32 spread = amd::pick_bytes(nibbles, extract_bits(nibbles, 16 * i + 4, 12), 0x05010400 + i * 0x00020002);
    const uint32 entries = spread & 0x07070707;
    const uint32 below = amd::pick_bytes(zeros - book.negative.word[0], zeros - book.negative.word[1], entries);
    const uint32 above = amd::pick_bytes(zeros + book.positive.word[0], zeros + book.positive.word[1], entries);
    octet.word[i] = amd::pick_bytes(below, above, (spread >> 1 & 0x04040404) | 0x03020100);
  }
  return octet;
}

// v_cvt_f32_ubyte0 to 3 convert any byte of a word at the full rate, so nothing needs raising.
template <int kBits>
constexpr float kByteBase = 0.0f;

template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index) {
  return static_cast<float>(word >> 8 * index & 0xff);
}

WS_DEVICE int dp4a(uint32 a, uint32 b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);  // both signed, and no clamp
#else
  return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

template <class Element>
WS_DEVICE uint32 pack(float low, float high) {
  return amd::narrow<Element>(low) | amd::narrow<Element>(high) << 16;
}

template <class Element>
WS_DEVICE Pair unpack(uint32 bits) {
  if constexpr (kSame<Element, bf16>) {
    return {as_float(bits << 16), as_float(bits & 0xffff0000)};
  } else {
    return {amd::widen_half(bits), amd::widen_half(bits >> 16)};
  }
}

// As FP16 with a zero atop the exponent, which is 256 times too small. All ones carry into that zero, and so give NaN.
WS_DEVICE Pair unpack_e4m3(uint32 bits) {
  constexpr uint32 kToHighBytes = 0x010c000c;  // the selector 12 gives a zero
  const uint32 bytes = amd::pick_bytes(bits, 0, kToHighBytes), sizes = bytes >> 1 & 0x3f803f80;
  const Pair pair = unpack<f16>((bytes & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000));
  return {pair.low * 256.0f, pair.high * 256.0f};
}

WS_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
WS_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
WS_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
WS_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// ---- Warps

// From a fixed lane, the value lands in a scalar register.
WS_DEVICE uint32 shuffle(uint32 value, int from_lane) {
  if (__builtin_constant_p(from_lane)) return __builtin_amdgcn_readlane(value, from_lane & (kWarp - 1));
  return __builtin_amdgcn_ds_bpermute((from_lane & (kWarp - 1)) * 4, value);
}

WS_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask) {
  if (__builtin_constant_p(lane_mask)) {
    if (lane_mask == 1) return amd::row_xor<1>(value);
    if (lane_mask == 2) return amd::row_xor<2>(value);
    if (lane_mask == 4) return amd::row_xor<4>(value);
    if (lane_mask == 8) return amd::row_xor<8>(value);
    if (lane_mask == 16) return amd::other_row(value);
  }
  return shuffle(value, threadIdx.x ^ lane_mask);
}

WS_DEVICE uint32 warp_max(uint32 value) {
  const auto keep_larger = [&](uint32 other) { value = other > value ? other : value; };
  keep_larger(amd::row_xor<1>(value));
  keep_larger(amd::row_xor<2>(value));
  keep_larger(amd::row_xor<4>(value));
  keep_larger(amd::row_xor<8>(value));
  keep_larger(amd::other_row(value));
  return value;
}

WS_DEVICE uint32 warp_total(uint32 value) {
  value += amd::row_xor<1>(value);
  value += amd::row_xor<2>(value);
  value += amd::row_xor<4>(value);
  value += amd::row_xor<8>(value);
  return value + amd::other_row(value);
}

// A wave's lanes run in step, so this only restrains the compiler.
WS_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// ---- Blocks

WS_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

WS_DEVICE void* dynamic_shared() {
  extern __shared__ uint128 launch_shared[];
  return launch_shared;
}

WS_DEVICE uint128 load_shared(const uint128* address) {
  const auto whole = *reinterpret_cast<const amd::Whole*>(address);
  return {whole[0], whole[1], whole[2], whole[3]};
}
WS_DEVICE void store_shared(uint128* address, const uint128& words) {
  *reinterpret_cast<amd::Whole*>(address) = amd::Whole{words.word[0], words.word[1], words.word[2], words.word[3]};
}

// ---- Memory

// With no hint: whether streaming past the Infinity Cache pays can only be measured on a card.
WS_DEVICE uint128 load_streaming(const uint128* address) { return *address; }

// RDNA2 and RDNA3 cannot load data without a register to receive it.
WS_DEVICE void prefetch(const void*, uint32) {}

WS_DEVICE uint32 atomic_add(uint32* address, uint32 value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
WS_DEVICE uint64 atomic_add(uint64* address, uint64 value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

WS_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

// ---- Dependent launch

// There is none: a kernel starts when the previous one on its stream has finished.
WS_DEVICE void pdl_wait_and_launch() {}

}  // namespace ws
