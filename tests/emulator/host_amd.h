// Runs amd.cuh on the CPU: each of clang's builtins does what AMD's ISA guide says of its instruction, in a wave of 32.
#pragma once

#include "host_parts.h"

namespace ws {

// V_PERM_B32. Selectors 8 to 11 spread the sign of an odd byte, 12 gives zero, and any higher one all ones.
WS_UNCHECKED uint32 __builtin_amdgcn_perm(uint32 high, uint32 low, uint32 selectors) {
  const uint64 bytes = uint64{high} << 32 | low;
  uint32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const uint32 selector = selectors >> shift & 0xff;
    const bool ones = selector > 12 || (selector >= 8 && selector < 12 && bytes >> (16 * (selector - 8) + 15) & 1);
    result |= (selector < 8 ? bytes >> 8 * selector & 0xff : ones ? 0xff : 0) << shift;
  }
  return result;
}

// V_BFE_U32
WS_DEVICE uint32 __builtin_amdgcn_ubfe(uint32 word, uint32 first, uint32 count) {
  return word >> (first & 31) & ((1u << (count & 31)) - 1);
}

// V_DOT4_I32_I8
WS_UNCHECKED int __builtin_amdgcn_sdot4(int a, int b, int sum, bool clamp) {
  if (clamp) emulator::fail("a clamped dot product is not emulated");
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<int8>(a >> shift) * static_cast<int8>(b >> shift);
  return sum;
}

// V_EXP_F32, V_LOG_F32, V_RSQ_F32 and V_RCP_F32, which flush subnormals.
WS_DEVICE float __builtin_amdgcn_exp2f(float x) { return host::flush(__builtin_exp2f(host::flush(x))); }
WS_DEVICE float __builtin_amdgcn_logf(float x) { return __builtin_log2f(host::flush(x)); }
WS_DEVICE float __builtin_amdgcn_rsqf(float x) { return 1.0f / __builtin_sqrtf(host::flush(x)); }
WS_DEVICE float __builtin_amdgcn_rcpf(float x) { return host::flush(1.0f / host::flush(x)); }

// V_CVT_F16_F32 and V_CVT_F32_F16. Not every host compiler has the type.
struct HostHalf {
  uint16 bits;
  WS_DEVICE explicit HostHalf(float value) : bits(host::narrow<f16>(value)) {}
  WS_DEVICE explicit operator float() const { return host::widen_half(bits); }
};

// DS_BPERMUTE_B32 counts lanes in bytes. V_READLANE_B32 does not.
WS_DEVICE uint32 __builtin_amdgcn_ds_bpermute(int address, uint32 value) { return host::shuffle(value, address / 4); }
WS_DEVICE uint32 __builtin_amdgcn_readlane(uint32 value, int lane) { return host::shuffle(value, lane); }

// V_MOV_B32 with a DPP control, of which 0x160 to 0x16f are DPP_ROW_XMASK.
WS_DEVICE uint32 __builtin_amdgcn_update_dpp(uint32, uint32 value, int control, int rows, int banks, bool) {
  if (control >> 4 != 0x16 || rows != 0xf || banks != 0xf)
    emulator::fail("the DPP control %#x is not emulated", control);
  return host::shuffle(value, threadIdx.x ^ (control & 15));
}

// V_PERMLANEX16_B32: a nibble for each lane of a row names a lane of the other row.
WS_DEVICE uint32 __builtin_amdgcn_permlanex16(uint32, uint32 value, uint32 low, uint32 high, bool, bool) {
  return host::shuffle(value, (~threadIdx.x & 16) | ((uint64{high} << 32 | low) >> threadIdx.x % 16 * 4 & 15));
}

WS_DEVICE void __builtin_amdgcn_fence(int, const char*) { asm volatile("" ::: "memory"); }
WS_DEVICE void __builtin_amdgcn_wave_barrier() { emulator::sync_warp(); }
WS_DEVICE void __builtin_amdgcn_s_barrier() { emulator::sync_block(0); }

constexpr int __HIP_MEMORY_SCOPE_AGENT = 4;
WS_DEVICE uint32 __hip_atomic_load(const uint32* address, int, int) { return *address; }
template <class Integer>
WS_DEVICE Integer __hip_atomic_fetch_add(Integer* address, Integer value, int, int) {
  emulator::check_atomic(address, sizeof value);
  return host::fetch_add(address, value);
}

WS_DEVICE uint128 (*launch_memory()) [] { return static_cast<uint128(*)[]>(emulator::dynamic_shared()); }

// It is empty on AMD, but the emulator goes on checking that kernels call it where NVIDIA needs it.
WS_DEVICE void pdl_wait_and_launch() {
  emulator::pdl_wait_and_launch();
}

}  // namespace ws

#pragma push_macro("__shared__")
#undef __shared__
#define __shared__
#define launch_shared (*launch_memory())  // turns the array's declaration into that function's
#define _Float16 HostHalf
#define pdl_wait_and_launch wait_on_amd
#include "amd.cuh"
#undef pdl_wait_and_launch
#pragma pop_macro("__shared__")
