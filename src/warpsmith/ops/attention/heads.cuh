// The heads that a kernel is compiled for.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;  // of the products and the output
constexpr int kQueryHeads = QUERY_HEADS;
constexpr int kCacheHeads = CACHE_HEADS;  // of keys, and as many of values

// What prologue.cuh needs of a layer.
struct PrologueTables {
  const Pair* rope;  // [context, kRotated / 2] of (cosine, sine)
  const float* query_gain;
  const float* key_gain;
};

}  // namespace ws
