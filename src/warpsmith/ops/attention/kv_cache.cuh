// The KV cache that a kernel is compiled for.
#pragma once

#include "e4m3.cuh"
#include "heads.cuh"
#include "scales.cuh"

namespace ws {

using KvElement = KV_ELEMENT;         // Element or FP8
constexpr int kHeadDim = HEAD_DIM;    // of a key
constexpr int kPageSize = PAGE_SIZE;  // 0 if it has no pages

// Rounds to the type of a cache or a query. FP8 saturates.
template <class Type>
WS_DEVICE Type rounded(float value) {
  if constexpr (kSame<Type, e4m3>) {
    return {static_cast<uint8>(pack_e4m3(value, 0.0f))};
  } else {
    return from_float<Type>(value);
  }
}

}  // namespace ws
