// Copies one plane of a layer's weights out of their blobs, into the ordinary layout that prefill kernels read.
//
// A block owns a stretch of one expert's plane. A launch takes either the experts on the device or the offloaded ones,
// so that the first need not wait for PCIe.
#include "device.cuh"

using namespace ws;

using Word = uint64;  // the widest that divides every plane
constexpr int kThreads = THREADS, kLoadsInFlight = LOADS_IN_FLIGHT;

// `staged`, if not null, has copies of the offloaded blobs, in the order of the experts.
struct Blobs {
  const char *first, *staged;
  int64 bytes;
  const int64* offsets;  // these two are as in table.cuh
  uint64 device_bytes;
};

struct Plane {
  Word* values;
  int64 words, stride;  // of an expert
  int64 start;          // within a blob, in bytes
};

extern "C" __global__ void __launch_bounds__(kThreads) gather_experts(Blobs blobs, Plane plane, bool offloaded) {
  pdl_wait_and_launch();
  const int expert = blockIdx.y, first = blockIdx.x * kThreads * kLoadsInFlight + threadIdx.x, words = plane.words;
  const int64 offset = blobs.offsets[expert];
  if ((uint64(offset) >= blobs.device_bytes) != offloaded) return;
  const char* blob = blobs.staged ? blobs.staged + expert * blobs.bytes : blobs.first + offset;
  const Word* source = reinterpret_cast<const Word*>(blob + plane.start);

  Word held[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) held[i] = source[ws::min(first + i * kThreads, words - 1)];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (first + i * kThreads < words) plane.values[expert * plane.stride + first + i * kThreads] = held[i];
  }
}
