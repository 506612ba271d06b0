// Powers of two in the 16-bit types, for `warpsmith bench exp` to time.
#pragma once

#include "device.cuh"

namespace ws {

// Of both values in a word. A target with no such instruction takes each through FP32.
template <class Element>
WS_DEVICE uint32 fast_exp2_pair(uint32 bits) {
#if defined(__CUDA_ARCH__)
  if constexpr (kSame<Element, f16>) {
    asm("ex2.approx.f16x2 %0, %0;" : "+r"(bits));
    return bits;
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    asm("ex2.approx.ftz.bf16x2 %0, %0;" : "+r"(bits));
    return bits;
  }
#endif
  const Pair pair = unpack<Element>(bits);
  return pack<Element>(fast_exp2(pair.low), fast_exp2(pair.high));
}

}  // namespace ws
