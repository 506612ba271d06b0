// The primitives that only Hopper has: barriers that count bytes, the copy engine (TMA), and products that a warpgroup
// takes straight from shared memory (wgmma). A warpgroup is four warps, the first of them a multiple of four.
#pragma once

#include "matrix.cuh"

namespace ws {

constexpr int kWarpgroup = 4 * kWarp;

// A panel that TMA or wgmma touches starts at a multiple of this, since they permute by address.
constexpr int kAtomAlignment = 8 * kLineBytes;

// The launch's shared memory, from its first such address. The launch asks for kAtomAlignment bytes more.
template <class Layout>
WS_DEVICE Layout& aligned_shared();

// ---- Barriers

// In shared memory. A phase ends when all have arrived and all expected bytes have landed; the next starts at once.
struct Barrier {
  uint64 state;

  // By one thread, before a `sync_block`.
  WS_DEVICE void start(int arrivals);

  WS_DEVICE void arrive();
  WS_DEVICE void expect(int bytes);  // of `tma_load`, before this thread arrives
  WS_DEVICE void expect_cp_async();  // this thread's `cp_async` so far, before it arrives

  // Until that phase has ended. Only its parity counts, so phase -1 has, and no waiter may fall two phases behind.
  WS_DEVICE void wait(int phase);
};

// A barrier, numbered 1 to 15, for `threads` of the block in whole warps. Those that only arrive do not wait.
WS_DEVICE void named_barrier_sync(int number, int threads);
WS_DEVICE void named_barrier_arrive(int number, int threads);

// Between a thread's own writes to shared memory and the barrier after which wgmma reads them. Copies that a barrier
// expected need none.
WS_DEVICE void fence_proxy_async();

// ---- Registers. A warpgroup that only copies gives them up to those that multiply. Counts are multiples of 8, the
// roles are the branches of one `if`, and the kernel has `__launch_bounds__(threads, 1)`.

template <int kRegisters>
WS_DEVICE void reg_dealloc();
template <int kRegisters>
WS_DEVICE void reg_alloc();

// ---- TMA

// From `Gpu.tensor_map`. A kernel takes it as `const __grid_constant__ TensorMap`, and passes it on by reference.
struct TensorMap;

// One thread starts to copy the map's box into a panel. `corner` is in PyTorch's order. What lies outside the tensor
// arrives as zeros, and counts as bytes.
template <int kRank>
WS_DEVICE void tma_load(uint128* panel, const TensorMap& map, const int (&corner)[kRank], Barrier& full);

// ---- wgmma. The whole warpgroup makes each call.

// Where a product finds 32 bytes of terms for each of its rows or columns. `first` is a line of a panel, at a multiple
// of 8, plus the chunks before the terms.
template <bool kTransposed>
struct Operand {
  uint64 descriptor;

  // The same so many chunks further on, for one addition.
  WS_DEVICE Operand after(uint32 chunks) const { return {descriptor >> 32 << 32 | uint32(descriptor) + chunks}; }
};

namespace detail {
WS_DEVICE uint64 descriptor(const uint128* first, uint32 leading_bytes);
}

// A line holds terms, and the rows or columns are consecutive lines.
WS_DEVICE Operand<false> k_major(const uint128* first) { return {detail::descriptor(first, 16)}; }

// The terms are 16 consecutive lines, each with 64 rows or columns. The next 64 are `panel_bytes` on. Not for e4m3.
WS_DEVICE Operand<true> mn_major(const uint128* first, uint32 panel_bytes) {
  return {detail::descriptor(first, panel_bytes)};
}

// Before the first product of a batch, and after this thread last wrote its sums or its `a`.
WS_DEVICE void wgmma_fence();

// Starts sums[64 x 2 kCount] = a * b, plus the old sums if `add`. There are 64, 128, 192 or 256 columns, or 32 if
// `a` is in shared memory. Warp w has rows 16 w and on; a lane holds four sums of each eight columns, and `a` if it is
// in registers, as for `mma`.
template <class Element, int kCount, bool kTransposedA, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], Operand<kTransposedA> a, Operand<kTransposedB> b, bool add);
template <class Element, int kCount, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], const uint32 (&a)[4], Operand<kTransposedB> b, bool add);

// The products since the last commit become a batch.
WS_DEVICE void wgmma_commit();

// Waits for all but the last kPending batches. Until then a batch may still read its panels and its `a`.
template <int kPending>
WS_DEVICE void wgmma_wait();

// A compiler cannot see that products are asynchronous. This keeps it from moving a use of the sums, or of an `a`,
// across the call, which goes before `wgmma_fence` and after `wgmma_wait`.
template <class Value, int kCount>
WS_DEVICE void pin(Value (&registers)[kCount]);

}  // namespace ws

#if defined(__CUDA_ARCH__)
#include "nvidia_hopper.cuh"
#else
#include "host_hopper.h"
#endif

namespace ws {

template <class Layout>
WS_DEVICE Layout& aligned_shared() {
  char* start = static_cast<char*>(dynamic_shared());
  return *reinterpret_cast<Layout*>(start + -shared_address(start) % kAtomAlignment);
}

// The start, the two strides, and the 128-byte permutation. Addresses and strides count 16 bytes.
WS_DEVICE uint64 detail::descriptor(const uint128* first, uint32 leading_bytes) {
  constexpr uint32 kHigh = kAtomAlignment >> 4 | 1 << 30;
  return uint64{kHigh} << 32 | (shared_address(first) & 0x3ffff) >> 4 | leading_bytes >> 4 << 16;
}

}  // namespace ws
