// The primitives of hopper.cuh on the CPU.
#pragma once

namespace ws {

namespace host {

// All 32 lanes must come. It is true for one of them, which goes on first.
WS_UNCHECKED bool together(const char* operation) { return meet(operation, operation); }

template <class Element>
WS_UNCHECKED float widen(uint32 bits) {
  if constexpr (kSame<Element, e4m3>) {
    return unpack_e4m3(bits & 0xff).low;
  } else {
    return unpack<Element>(bits & 0xffff).low;
  }
}

WS_UNCHECKED void start_product(emulator::Product mine) {
  if (const auto lanes = meet("wgmma", mine)) emulator::start_product(lanes);
}

}  // namespace host

WS_DEVICE uint32 shared_address(const void* address) { return emulator::shared_address(address); }

WS_DEVICE void Barrier::start(int arrivals) { emulator::start_barrier(this, arrivals); }
WS_DEVICE void Barrier::arrive() { emulator::arrive(this); }
WS_DEVICE void Barrier::expect(int bytes) { emulator::expect_bytes(this, bytes); }
WS_DEVICE void Barrier::expect_cp_async() { emulator::expect_cp_async(this); }
WS_DEVICE void Barrier::wait(int phase) { emulator::wait_for_lap(this, phase); }

WS_DEVICE void named_barrier_sync(int number, int threads) {
  host::together("named_barrier_sync");
  emulator::meet_some(number, threads, true);
}

WS_DEVICE void named_barrier_arrive(int number, int threads) {
  host::together("named_barrier_arrive");
  emulator::meet_some(number, threads, false);
}

WS_DEVICE void fence_proxy_async() { emulator::fence_proxy_async(); }

template <int kRegisters>
WS_DEVICE void reg_dealloc() {
  static_assert(kRegisters % 8 == 0 && 24 <= kRegisters && kRegisters <= 256);
  host::together("a change of registers");
}

template <int kRegisters>
WS_DEVICE void reg_alloc() {
  reg_dealloc<kRegisters>();
}

struct TensorMap {
  emulator::Map map;
};

template <int kRank>
WS_DEVICE void tma_load(uint128* panel, const TensorMap& map, const int (&corner)[kRank], Barrier& full) {
  emulator::tma_load(panel, map.map, corner, kRank, &full);
}

WS_DEVICE void wgmma_fence() {
  if (host::together("wgmma_fence")) emulator::wgmma_fence();
}

template <class Element, int kCount, bool kTransposedA, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], Operand<kTransposedA> a, Operand<kTransposedB> b, bool add) {
  host::start_product({host::widen<Element>,
                       sizeof(Element),
                       2 * kCount,
                       kTransposedA,
                       kTransposedB,
                       add,
                       a.descriptor,
                       b.descriptor,
                       {},
                       sums});
}

template <class Element, int kCount, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], const uint32 (&a)[4], Operand<kTransposedB> b, bool add) {
  host::start_product({host::widen<Element>,
                       sizeof(Element),
                       2 * kCount,
                       false,
                       kTransposedB,
                       add,
                       0,
                       b.descriptor,
                       {a[0], a[1], a[2], a[3]},
                       sums});
}

WS_DEVICE void wgmma_commit() {
  if (host::together("wgmma_commit")) emulator::wgmma_commit();
}

template <int kPending>
WS_DEVICE void wgmma_wait() {
  if (host::together("wgmma_wait")) emulator::wgmma_wait(kPending);
}

template <class Value, int kCount>
WS_DEVICE void pin(Value (&registers)[kCount]) {
  asm volatile("" ::"r"(registers) : "memory");
}

}  // namespace ws
