// CUDA's keywords and built-in variables, for a host compiler.
#pragma once

#include "runtime.h"

#define WS_DEVICE inline __attribute__((always_inline))
#define __device__
#define __global__ __attribute__((noipa))

// Blocks run one at a time, so they can share one copy. Nothing else in a kernel's library starts as zeros:
// its .bss section is exactly its static shared memory.
#define __shared__ static __attribute__((used))
#define alignas(bytes) __attribute__((aligned(bytes)))  // the keyword may not follow `static`

// No attribute merely carries a number. This one puts so many no-ops before the function, for entry.cpp to
// count.
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry(+(threads), +(threads))))

#define threadIdx (::emulator::thread_index())
#define blockIdx (::emulator::block_index())
#define blockDim (::emulator::block_size())
#define gridDim (::emulator::grid_size())

extern "C" {
float erff(float) noexcept;
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
}

// Written out, because the C library's return NaN for a signalling NaN and either zero for (0, -0).
WS_DEVICE float fmaxf(float a, float b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; }
WS_DEVICE float fminf(float a, float b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
