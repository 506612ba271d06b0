// Copies one plane of a layer's weights out of their records, into the ordinary layout that prefill kernels read.
//
// A block owns a stretch of one expert's plane. A launch takes either the experts on the device or the absent ones, so
// that the first need not wait for the link.
#include "device.cuh"

using namespace ws;

using Word = uint64;  // the widest that divides every plane
constexpr int kThreads = THREADS, kDepth = DEPTH;

// `landed`, if not null, has copies of the absent records, in the order of the experts.
struct Records {
  const char *first, *landed;
  int64 bytes;
  const int64* offsets;  // these two are as in store.cuh
  uint64 device_bytes;
};

struct Plane {
  Word* values;
  int64 words, stride;  // of an expert
  int64 start;          // within a record, in bytes
};

extern "C" __global__ void __launch_bounds__(kThreads) gather_experts(Records records, Plane plane, bool absent) {
  pdl_wait_and_launch();
  const int expert = blockIdx.y, first = blockIdx.x * kThreads * kDepth + threadIdx.x, words = plane.words;
  const int64 offset = records.offsets[expert];
  if ((uint64(offset) >= records.device_bytes) != absent) return;
  const char* record = records.landed ? records.landed + expert * records.bytes : records.first + offset;
  const Word* source = reinterpret_cast<const Word*>(record + plane.start);

  Word held[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) held[i] = source[ws::min(first + i * kThreads, words - 1)];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (first + i * kThreads < words) plane.values[expert * plane.stride + first + i * kThreads] = held[i];
  }
}
