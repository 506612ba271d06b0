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
  if (const auto lanes = meet("multiply", mine)) emulator::start_product(lanes);
}

}  // namespace host

WS_DEVICE uint32 shared_address(const void* address) { return emulator::shared_address(address); }

WS_DEVICE void Barrier::start(int arrivals) { emulator::start_barrier(this, arrivals); }
WS_DEVICE void Barrier::arrive() { emulator::arrive(this); }
WS_DEVICE void Barrier::expect(int bytes) { emulator::expect_bytes(this, bytes); }
WS_DEVICE void Barrier::expect_copies() { emulator::expect_copies(this); }
WS_DEVICE void Barrier::wait(int lap) { emulator::wait_for_lap(this, lap); }

WS_DEVICE void sync_some(int number, int threads) {
  host::together("sync_some");
  emulator::meet_some(number, threads, true);
}

WS_DEVICE void arrive_some(int number, int threads) {
  host::together("arrive_some");
  emulator::meet_some(number, threads, false);
}

WS_DEVICE void fence_for_products() { emulator::fence_for_products(); }

template <int kRegisters>
WS_DEVICE void lower_registers() {
  static_assert(kRegisters % 8 == 0 && 24 <= kRegisters && kRegisters <= 256);
  host::together("a change of registers");
}

template <int kRegisters>
WS_DEVICE void raise_registers() {
  lower_registers<kRegisters>();
}

struct TensorMap {
  emulator::Map map;
};

template <int kRank>
WS_DEVICE void copy_box(Words* panel, const TensorMap& map, const int (&corner)[kRank], Barrier& full) {
  emulator::copy_box(panel, map.map, corner, kRank, &full);
}

WS_DEVICE void begin_products() {
  if (host::together("begin_products")) emulator::begin_products();
}

template <class Element, int kCount, bool kTransposedA, bool kTransposedB>
WS_DEVICE void multiply(float (&sums)[kCount], Operand<kTransposedA> a, Operand<kTransposedB> b, bool add) {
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
WS_DEVICE void multiply(float (&sums)[kCount], const uint32 (&a)[4], Operand<kTransposedB> b, bool add) {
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

WS_DEVICE void commit_products() {
  if (host::together("commit_products")) emulator::commit_products();
}

template <int kPending>
WS_DEVICE void wait_products() {
  if (host::together("wait_products")) emulator::wait_products(kPending);
}

template <class Value, int kCount>
WS_DEVICE void pin(Value (&registers)[kCount]) {
  asm volatile("" ::"r"(registers) : "memory");
}

}  // namespace ws
