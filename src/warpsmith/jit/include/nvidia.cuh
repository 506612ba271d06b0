// The primitives on NVIDIA GPUs from Ampere on.
#pragma once

namespace ws {

constexpr uint32 kAllLanes = 0xffffffff;

WS_DEVICE float as_float(uint32 bits) { return __uint_as_float(bits); }
WS_DEVICE uint32 as_bits(float value) { return __float_as_uint(value); }
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count) { return word >> first & (1u << count) - 1; }

WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  uint32 result;  // __byte_perm would spend an instruction on masking the selector
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// An instruction takes one immediate. Left to itself, ptxas copies any second constant into a register before every
// use. Blocks have one dimension, which it does not know.
WS_DEVICE uint32 in_register(uint32 constant) { return constant + threadIdx.z; }

// Where a selector has bit 3 set, prmt spreads the byte's sign instead. No size has a sign, so each half of the
// book gives zero for the other's nibbles, and one three-way sum joins them without a carry.
WS_DEVICE Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero) {
  // Decoding keeps the integer unit busy, so the multiplier does the shift, as a dot product.
  const auto half = [](uint32 word, int i) { return i ? __dp2a_lo(word, in_register(0x100), 0u) : word; };
  Octet octet;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32 selector = half(nibbles, i), flipped = half(nibbles ^ 0x88888888, i);
    octet.word[i] = zero * 0x01010101 +
                    permute_bytes(in_register(book.positive.word[0]), book.positive.word[1], flipped) -
                    permute_bytes(in_register(book.negative.word[0]), book.negative.word[1], selector);
  }
  return octet;
}

template <int kBits>
constexpr float kByteBase = 256.0f;

// In the float 256, a unit is bit 15. A dot product puts the byte there, again on the multiplier.
template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index) {
  const uint32 base = in_register(as_bits(kByteBase<kBits>)), unit = in_register(0x8000u << index % 2 * 16);
  return as_float(index < 2 ? __dp2a_lo(unit, word, base) : __dp2a_hi(unit, word, base));
}

template <class Element>
WS_DEVICE uint32 pack(float low, float high) {
  uint32 bits;
  if constexpr (kSame<Element, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <class Element>
WS_DEVICE Pair unpack(uint32 bits) {
  if constexpr (kSame<Element, bf16>) {
    return {as_float(bits << 16), as_float(bits & 0xffff0000)};
  } else {
    Pair pair;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(pair.low), "=f"(pair.high)
        : "r"(bits));
    return pair;
  }
}

WS_DEVICE int dp4a(uint32 a, uint32 b, int sum) { return __dp4a(static_cast<int>(a), static_cast<int>(b), sum); }

WS_DEVICE Pair unpack_e4m3(uint32 bits) {
  uint32 halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16>(bits)));
  return unpack<f16>(halves);
#else
  halves = permute_bytes(bits, 0, 0x1404);
  const uint32 sizes = halves >> 1 & 0x3f803f80, not_numbers = (sizes + 0x00800080) & 0x40004000;
  const Pair pair = unpack<f16>(halves & 0x80008000 | sizes | not_numbers);
  return {pair.low * 256.0f, pair.high * 256.0f};  // the exponents' biases differ by 8
#endif
}

#define WS_SPECIAL_FUNCTION(name, instruction)                     \
  WS_DEVICE float name(float x) {                                  \
    float y;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
WS_SPECIAL_FUNCTION(fast_exp2, "ex2")
WS_SPECIAL_FUNCTION(fast_log2, "lg2")
WS_SPECIAL_FUNCTION(fast_rsqrt, "rsqrt")
WS_SPECIAL_FUNCTION(fast_reciprocal, "rcp")
#undef WS_SPECIAL_FUNCTION

WS_DEVICE uint32 shuffle(uint32 value, int from_lane) { return __shfl_sync(kAllLanes, value, from_lane); }
WS_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask) { return __shfl_xor_sync(kAllLanes, value, lane_mask); }
WS_DEVICE uint32 warp_max(uint32 value) { return __reduce_max_sync(kAllLanes, value); }
WS_DEVICE uint32 warp_total(uint32 value) { return __reduce_add_sync(kAllLanes, value); }
WS_DEVICE void sync_warp() { __syncwarp(); }

#if !defined(WS_PORTABLE)
WS_DEVICE uint32 fma_bf16(uint32 a, uint32 b, uint32 c) {
  uint32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

#define WS_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <class Element>
WS_DEVICE void mma(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  if constexpr (kSame<Element, bf16>) {
    WS_MMA("bf16");
  } else {
    WS_MMA("f16");
  }
}
#undef WS_MMA

WS_DEVICE void imma(int (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

WS_DEVICE void sync_block() { __syncthreads(); }

WS_DEVICE void* dynamic_shared() {
  extern __shared__ uint128 launch_shared[];
  return launch_shared;
}

WS_DEVICE uint128 load_shared(const uint128* address) { return *address; }
WS_DEVICE void store_shared(uint128* address, const uint128& words) { *address = words; }

WS_DEVICE uint64 evict_first() {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Not ld.global.nc, which ptxas moves below griddepcontrol.wait.
#define WS_STREAMING_LOAD(name, l1_policy)                                                            \
  WS_DEVICE uint128 name(const uint128* address) {                                                    \
    uint128 words;                                                                                    \
    asm volatile("ld.global.L1::" l1_policy ".L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"      \
                 : "=r"(words.word[0]), "=r"(words.word[1]), "=r"(words.word[2]), "=r"(words.word[3]) \
                 : "l"(address), "l"(evict_first()));                                                 \
    return words;                                                                                     \
  }
WS_STREAMING_LOAD(load_streaming, "no_allocate")
WS_STREAMING_LOAD(load_through_l1, "evict_first")
#undef WS_STREAMING_LOAD

WS_DEVICE void prefetch(const void* address, uint32 bytes) {
#if __CUDA_ARCH__ >= 900 && !defined(WS_RESTRICTED)
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  constexpr uint32 kLine = 128;
  for (uint32 offset = 0; offset < bytes; offset += kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(address) + offset));
  }
#endif
}

WS_DEVICE uint32 atomic_add(uint32* address, uint32 value) { return atomicAdd(address, value); }
WS_DEVICE uint64 atomic_add(uint64* address, uint64 value) { return atomicAdd(address, value); }
WS_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

WS_DEVICE void pdl_wait_and_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ws
