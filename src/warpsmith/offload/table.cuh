// How a kernel finds an expert that may be on the device or in pinned host memory. The same loads read its blob in
// either place. The table is on the device, so a captured graph stays valid when experts move. No kernel that writes
// the table ever comes right before one that reads it, so it may be read before `pdl_wait_and_launch`.
#pragma once

#include "formats/reader.cuh"

namespace ws {

struct ExpertTable {
  const int64* offsets;  // of each expert's blob from the device's first, in bytes
  uint64 device_bytes;   // any offset beyond these is the host's
  uint32 (*reads)[2];    // of each expert: from the device, and from the host

  WS_DEVICE void count(int expert) const { atomic_add(&reads[expert][uint64(offsets[expert]) >= device_bytes], 1u); }

  // An expert's matrix, given that of the blob at offset 0.
  WS_DEVICE Matrix locate(const Matrix& first, int expert) const {
    const auto moved = [&](const void* plane) { return static_cast<const char*>(plane) + offsets[expert]; };
    return {moved(first.codes), moved(first.headers), 0, first.row_stride};
  }
};

}  // namespace ws
