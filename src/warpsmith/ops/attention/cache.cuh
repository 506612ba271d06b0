// The cache that a kernel is compiled for.
#pragma once

#include "e4m3.cuh"
#include "heads.cuh"
#include "scales.cuh"

namespace ws {

using Stored = STORED;                    // Element or FP8
constexpr int kWidth = WIDTH;             // of a key
constexpr int kPageTokens = PAGE_TOKENS;  // 0 if it has no pages

// Of [sequences or pages, heads, slots, width].
struct Strides {
  int64 outer, head, slot;
};

// FP8 saturates.
template <class Type>
WS_DEVICE Type rounded(float value) {
  if constexpr (kSame<Type, e4m3>) {
    return {static_cast<uint8>(pack_e4m3(value, 0.0f))};
  } else {
    return from_float<Type>(value);
  }
}

}  // namespace ws
