// How the decode kernels find an expert that may be anywhere. Its weights are one record, on the device or in pinned
// host memory, and the same loads read either. The table is on the device, so a captured graph stays valid when experts
// move; no kernel that writes it is ever the previous one. Without OFFLOADED, all of this compiles to nothing.
#pragma once

#include "ops/moe/layer.cuh"

constexpr bool kOffloaded = OFFLOADED;

struct Store {
  const int64* offsets;  // of each expert's record from the device's first, in bytes
  uint64 device_bytes;   // any offset beyond these is the host's
  uint32 (*reads)[2];    // of each expert: from the device, and from the host

  WS_DEVICE void count(int expert) const { atomic_add(&reads[expert][uint64(offsets[expert]) >= device_bytes], 1u); }
};

// One projection of every expert. With a store, the kernel's argument describes the record at offset 0.
struct Located {
  const Projection& first;
  const Store& store;

  WS_DEVICE decltype(auto) of(int expert) const {
    if constexpr (kOffloaded) {
      const auto moved = [&](const void* plane) { return static_cast<const char*>(plane) + store.offsets[expert]; };
      const Matrix& weight = first.weight;
      return Projection{{moved(weight.codes), moved(weight.headers), 0, weight.row_stride}, first.bias};
    } else {
      return first;
    }
  }
};
