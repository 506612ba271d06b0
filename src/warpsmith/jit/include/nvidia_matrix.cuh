// The primitives of matrix.cuh, in PTX.
#pragma once

namespace ws {

WS_DEVICE uint32 shared_address(const void* address) { return __cvta_generic_to_shared(address); }

WS_DEVICE void cp_async(uint128* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

WS_DEVICE void cp_async_streaming(uint128* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
               "l"(from), "r"(present ? 16 : 0), "l"(evict_first())
               : "memory");
}

WS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
WS_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#define WS_LOAD_MATRICES(form)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3]) \
               : "r"(shared_address(row))                                                   \
               : "memory")
template <bool kTransposed>
WS_DEVICE void ldmatrix(uint32 (&matrices)[4], const uint128* row) {
  if constexpr (kTransposed) {
    WS_LOAD_MATRICES(".trans");
  } else {
    WS_LOAD_MATRICES("");
  }
}
#undef WS_LOAD_MATRICES

}  // namespace ws
