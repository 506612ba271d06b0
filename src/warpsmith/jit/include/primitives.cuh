// Everything that device code may ask of the hardware. Each target defines these functions in a header of
// its own, so that kernels hold no assembly and one source serves every target.
#pragma once

#if defined(__CUDA_ARCH__)
#define WS_DEVICE __device__ __forceinline__
#elif defined(__HIP__)
// Nothing is compiled for the host, but clang evaluates the constants at file scope as if there.
#define WS_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#include "host_dialect.h"  // the tests' emulator: threadIdx, __shared__, WS_DEVICE and their like
#endif

namespace ws {

using int8 = signed char;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

constexpr int kWarp = 32;

// The 16-bit floats are storage only: all arithmetic outside `mma` is FP32.
struct bf16 {
  uint16 bits;
};
struct f16 {
  uint16 bits;
};

struct Pair {
  float low, high;
};

// The widest load: 16 bytes a lane.
struct alignas(16) uint128 {
  uint32 word[4];
};

// Eight bytes, in order.
struct Octet {
  uint32 word[2];
};

// Sixteen integers, held as sizes under 128: the first eight stand for their negatives.
struct Codebook {
  Octet negative, positive;

  static constexpr Codebook of(const uint8 (&negative)[8], const uint8 (&positive)[8]) {
    Codebook book = {};
    for (int i = 0; i < 8; ++i) {
      book.negative.word[i / 4] |= uint32{negative[i]} << i % 4 * 8;
      book.positive.word[i / 4] |= uint32{positive[i]} << i % 4 * 8;
    }
    return book;
  }
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// ---- Bits and numbers

WS_DEVICE float as_float(uint32 bits);
WS_DEVICE uint32 as_bits(float value);
WS_DEVICE uint32 extract_bits(uint32 word, int first, int count);  // count < 32

// Byte i of the result is byte `selector >> 4i & 7` of the eight in (low, high). Bit 3 of each nibble is 0.
WS_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector);

// Byte i of the result is `zero` plus the entry that nibble i names. Every such sum must fit a byte.
WS_DEVICE Octet look_up(const Codebook& book, uint32 nibbles, uint32 zero);

// kByteBase<kBits> plus a byte of `word` that has at most kBits bits, exactly. Each target names the base that
// makes this one quick instruction.
template <int kBits>
WS_DEVICE float raised_byte(uint32 word, int index);

// `sum` plus the dot product of two words of four signed bytes.
WS_DEVICE int dp4a(uint32 a, uint32 b, int sum);

// The two E4M3 floats in the low half of a word.
WS_DEVICE Pair unpack_e4m3(uint32 bits);

// Two 16-bit floats in a word, the first in its low half. Packing rounds to the nearest even.
template <class Element>
WS_DEVICE uint32 pack(float low, float high);
template <class Element>
WS_DEVICE Pair unpack(uint32 bits);

// a * b + c on pairs of BF16, rounded once, with subnormals. Only GPUs with tensor cores have it.
WS_DEVICE uint32 fma_bf16(uint32 a, uint32 b, uint32 c);

// The special-function unit's own results, good to about 22 bits.
WS_DEVICE float fast_exp2(float x);
WS_DEVICE float fast_log2(float x);
WS_DEVICE float fast_rsqrt(float x);
WS_DEVICE float fast_reciprocal(float x);

// ---- Warps. All 32 lanes make each call together.

WS_DEVICE uint32 shuffle(uint32 value, int from_lane);
WS_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask);
WS_DEVICE uint32 warp_max(uint32 value);
WS_DEVICE uint32 warp_total(uint32 value);
WS_DEVICE void sync_warp();

// sums[16 x 8] += a[16 x 16] * b[16 x 8], in FP32. With quad = lane / 4 and j = lane % 4 * 2, a lane holds
//   a:    [quad][j, j+1], [quad + 8][j, j+1], [quad][j+8, j+9], [quad + 8][j+8, j+9]
//   b:    [j, j+1][quad], [j+8, j+9][quad]
//   sums: [quad][j], [quad][j+1], [quad + 8][j], [quad + 8][j+1]
template <class Element>
WS_DEVICE void mma(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]);

// sums[16 x 8] += a[16 x 32] * b[32 x 8], exactly, for unsigned bytes in a and signed ones in b. Where a register of
// `mma` has two neighbours in K, this one has four. Only GPUs with tensor cores have it.
WS_DEVICE void imma(int (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]);

// ---- Blocks

WS_DEVICE void sync_block();

// The shared memory that the launch asked for, aligned to 16 bytes.
WS_DEVICE void* dynamic_shared();

// One 16-byte access, for certain. Were a compiler to split it, neighbouring lanes would meet in the banks.
WS_DEVICE uint128 load_shared(const uint128* address);
WS_DEVICE void store_shared(uint128* address, const uint128& words);

// ---- Memory

// Data that is read once: it bypasses L1 and is the first to leave L2. The load is issued where it is
// written, so one that stands before `pdl_wait_and_launch` overlaps the previous kernel.
WS_DEVICE uint128 load_streaming(const uint128* address);

// The same for data of which a warp's next load reads the rest of each sector. It stays in L1 until the room is needed.
// Only GPUs with tensor cores have it.
WS_DEVICE uint128 load_through_l1(const uint128* address);

// Starts to bring `bytes` into L2, from one lane. Both arguments are multiples of 16.
WS_DEVICE void prefetch(const void* address, uint32 bytes);

// In shared or global memory; returns the old value. There is none for floats: sums keep a fixed order.
WS_DEVICE uint32 atomic_add(uint32* address, uint32 value);
WS_DEVICE uint64 atomic_add(uint64* address, uint64 value);

WS_DEVICE void fence_device();

// ---- Programmatic dependent launch (PDL)

// Waits until the previous kernel has finished, then lets the next one start. So a kernel overlaps its
// predecessor only: before this call it may read whatever that one does not write, and may write nothing.
// Every thread of every kernel makes the call, once.
WS_DEVICE void pdl_wait_and_launch();

}  // namespace ws

#if defined(__CUDA_ARCH__)
#include "nvidia.cuh"
#elif defined(__HIP__)
#include "amd.cuh"
#elif defined(WS_PORTABLE)
#include "host_amd.h"  // amd.cuh, on the emulator
#else
#include "host.h"
#endif

#if defined(WS_PORTABLE)  // a GPU with no tensor cores, or one that is to act so
#include "portable.cuh"
#endif
