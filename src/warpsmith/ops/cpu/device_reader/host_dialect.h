// The little of CUDA's dialect that the GPU's readers use. `primitives.cuh` includes it when a host compiler reads it.
#pragma once

#include <math.h>

#define WS_DEVICE inline __attribute__((always_inline))

// Only for helpers that no reader calls.
extern const struct ThreadIndex {
  unsigned x;
} threadIdx;
