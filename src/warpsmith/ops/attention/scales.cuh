// The scales that dequantise FP8 queries, keys and values.
#pragma once

#include "device.cuh"

namespace ws {

// A factor for each head. With no address they are all 1.
struct Scales {
  const float* address;
  int64 stride;

  WS_DEVICE float operator[](int head) const { return address ? address[head * stride] : 1.0f; }
};

}  // namespace ws
