// The primitives that feed `mma` from shared memory, on NVIDIA GPUs from Ampere on.
#pragma once

#include "e4m3.cuh"

namespace ws {

constexpr int kLineBytes = 128, kLineChunks = kLineBytes / sizeof(uint128);

// Lines of 128 bytes in shared memory. The chunks of a line are permuted by its number, so that eight lanes meet in no
// bank whether they go along a line or across eight. This is also the layout that TMA writes and wgmma reads.
template <int kLines>
struct SwizzledAtom {
  static_assert(kLines % 8 == 0);
  uint128 chunks[kLines * kLineChunks];

  WS_DEVICE uint128* chunk(int line, int index) { return chunks + line * kLineChunks + (index ^ line & 7); }
  WS_DEVICE const uint128* chunk(int line, int index) const { return chunks + line * kLineChunks + (index ^ line & 7); }
};

// Starts a copy from global to shared memory. If `present` is false it reads nothing and writes zeros.
WS_DEVICE void cp_async(uint128* to, const void* from, bool present = true);

// The same for bytes that nothing will read again, which L2 may then drop first.
WS_DEVICE void cp_async_streaming(uint128* to, const void* from, bool present);

// This thread's copies since its last commit become a group.
WS_DEVICE void cp_async_commit();

// Waits until all but the last kPending of this thread's groups have landed. Other threads need a barrier after that.
template <int kPending>
WS_DEVICE void cp_async_wait();

// Four 8 x 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m. With quad = lane / 4 and j = lane % 4 * 2,
// a lane gets [quad][j, j+1] of each, or if kTransposed [j, j+1][quad]. All 32 lanes call together.
template <bool kTransposed = false>
WS_DEVICE void ldmatrix(uint32 (&matrices)[4], const uint128* row);

// `mma` with 32 terms: where a register has two neighbours there, it has four here.
template <>
WS_DEVICE void mma<e4m3>(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  const auto widen = [](uint32 bits) {
    const Pair pair = unpack_e4m3(bits);
    return pack<f16>(pair.low, pair.high);
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {  // the terms are in another order, the same for both
    mma<f16>(sums, {widen(a[2 * i]), widen(a[2 * i + 1]), widen(a[2 * i] >> 16), widen(a[2 * i + 1] >> 16)},
             {widen(b[i]), widen(b[i] >> 16)});
  }
#endif
}

}  // namespace ws

#if defined(__CUDA_ARCH__)
#include "nvidia_matrix.cuh"
#else
#include "host_matrix.h"
#endif
