// While a short kernel waits on latency, the memory system can fetch the weights of a later one.
#pragma once

#include "device.cuh"

namespace ws {

struct Upcoming {
  const char* data;
  int64 bytes;
};

// The launch's blocks share the range out. Call it from every thread.
WS_DEVICE void prefetch_share(const Upcoming& upcoming) {
  constexpr int64 kPiece = 8192;  // few enough instructions, and short enough to spread over every block
  if (threadIdx.x != blockDim.x - 1) return;
  const int64 block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const int64 blocks = gridDim.x * gridDim.y * gridDim.z;
#pragma unroll 1
  for (int64 offset = block * kPiece; offset < upcoming.bytes; offset += blocks * kPiece) {
    prefetch(upcoming.data + offset, smaller(kPiece, upcoming.bytes - offset));
  }
}

}  // namespace ws
