// The primitives of hopper.cuh, in PTX for sm_90a.
#pragma once

namespace ws {

// ---- Barriers

WS_DEVICE void Barrier::start(int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  fence_proxy_async();  // TMA is on the same side of that fence
}

WS_DEVICE void Barrier::arrive() {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
}

WS_DEVICE void Barrier::expect(int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
}

WS_DEVICE void Barrier::expect_cp_async() {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
}

WS_DEVICE void Barrier::wait(int phase) {
  asm volatile(
      "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(
          shared_address(this)),
      "r"(phase & 1)
      : "memory");
}

WS_DEVICE void named_barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

WS_DEVICE void named_barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

WS_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Registers

template <int kRegisters>
WS_DEVICE void reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
WS_DEVICE void reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- TMA

struct alignas(128) TensorMap {
  uint64 opaque[16];
};

// The instruction takes the innermost coordinate first.
#define WS_COPY_BOX(rank, coordinates)                                                                        \
  asm volatile("cp.async.bulk.tensor." rank                                                                   \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" coordinates                \
               "}], [%2];" ::"r"(shared_address(panel)),                                                      \
               "l"(&map), "r"(shared_address(&full)), "r"(corner[0]), "r"(corner[1]), "r"(corner[2 % kRank]), \
               "r"(corner[3 % kRank])                                                                         \
               : "memory")
template <int kRank>
WS_DEVICE void tma_load(uint128* panel, const TensorMap& map, const int (&corner)[kRank], Barrier& full) {
  static_assert(2 <= kRank && kRank <= 4);
  if constexpr (kRank == 2) WS_COPY_BOX("2d", "%4, %3");
  if constexpr (kRank == 3) WS_COPY_BOX("3d", "%5, %4, %3");
  if constexpr (kRank == 4) WS_COPY_BOX("4d", "%6, %5, %4, %3");
}
#undef WS_COPY_BOX

// ---- wgmma

WS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
WS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <class Value, int kCount>
WS_DEVICE void pin(Value (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kSame<Value, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}

// An asm statement names each register, so each width is a statement of its own. The sums are its first operands.
// clang-format off
#define WS_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WS_NAMES_64 WS_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WS_NAMES_128 WS_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WS_NAMES_192 WS_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define WS_NAMES_256 WS_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define WS_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define WS_SIXTEEN(i) WS_FOUR(i), WS_FOUR(i + 4), WS_FOUR(i + 8), WS_FOUR(i + 12)
#define WS_SUMS_32 WS_SIXTEEN(0)
#define WS_SUMS_64 WS_SUMS_32, WS_SIXTEEN(16)
#define WS_SUMS_128 WS_SUMS_64, WS_SIXTEEN(32), WS_SIXTEEN(48)
#define WS_SUMS_192 WS_SUMS_128, WS_SIXTEEN(64), WS_SIXTEEN(80)
#define WS_SUMS_256 WS_SUMS_192, WS_SIXTEEN(96), WS_SIXTEEN(112)

#define WS_WGMMA(columns, types, add_name, sources, transposes, ...)                                \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " add_name ", 0;"                                 \
               "wgmma.mma_async.sync.aligned.m64n" #columns types " {" WS_NAMES_##columns "}, "     \
               sources ", add, 1, 1" transposes ";}"                                                \
               : WS_SUMS_##columns : "r"(int{add}), "l"(b.descriptor), "n"(int{kTransposedB}), __VA_ARGS__)

#define WS_EACH_TYPE(columns, add_name, sources, transposes, ...)                                   \
  if constexpr (2 * kCount == columns) {                                                            \
    if constexpr (kSame<Element, bf16>)                                                             \
      WS_WGMMA(columns, "k16.f32.bf16.bf16", add_name, sources, transposes, __VA_ARGS__);           \
    if constexpr (kSame<Element, f16>)                                                              \
      WS_WGMMA(columns, "k16.f32.f16.f16", add_name, sources, transposes, __VA_ARGS__);             \
    if constexpr (kSame<Element, e4m3>)                                                             \
      WS_WGMMA(columns, "k32.f32.e4m3.e4m3", add_name, sources, "", __VA_ARGS__);                   \
  }

template <class Element, int kCount, bool kTransposedA, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], Operand<kTransposedA> a, Operand<kTransposedB> b, bool add) {
  static_assert(kCount == 16 || kCount % 32 == 0 && kCount <= 128);
  static_assert(sizeof(Element) == 2 || !(kTransposedA || kTransposedB));
  WS_EACH_TYPE(32, "%16", "%19, %17", ", %20, %18", "l"(a.descriptor), "n"(int{kTransposedA}))
  WS_EACH_TYPE(64, "%32", "%35, %33", ", %36, %34", "l"(a.descriptor), "n"(int{kTransposedA}))
  WS_EACH_TYPE(128, "%64", "%67, %65", ", %68, %66", "l"(a.descriptor), "n"(int{kTransposedA}))
  WS_EACH_TYPE(192, "%96", "%99, %97", ", %100, %98", "l"(a.descriptor), "n"(int{kTransposedA}))
  WS_EACH_TYPE(256, "%128", "%131, %129", ", %132, %130", "l"(a.descriptor), "n"(int{kTransposedA}))
}

template <class Element, int kCount, bool kTransposedB>
WS_DEVICE void wgmma(float (&sums)[kCount], const uint32 (&a)[4], Operand<kTransposedB> b, bool add) {
  static_assert(kCount % 32 == 0 && kCount <= 128 && (sizeof(Element) == 2 || !kTransposedB));
  WS_EACH_TYPE(64, "%32", "{%35, %36, %37, %38}, %33", ", %34", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
  WS_EACH_TYPE(128, "%64", "{%67, %68, %69, %70}, %65", ", %66", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
  WS_EACH_TYPE(192, "%96", "{%99, %100, %101, %102}, %97", ", %98", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
  WS_EACH_TYPE(256, "%128", "{%131, %132, %133, %134}, %129", ", %130", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
}
// clang-format on

}  // namespace ws
