// y[token] = scale * table[ids[token]], in FP32. A thread owns one vector of one token's row.
#include "formats/readers.cuh"

using namespace ws;

using Reader = READER;
constexpr int kWidth = WIDTH, kHeight = HEIGHT, kThreads = THREADS;

extern "C" __global__ void __launch_bounds__(kThreads) embed(Matrix table, const int* ids, float scale, float* y) {
  constexpr int kVec = Reader::kVec;
  const int vec = blockIdx.y * kThreads + threadIdx.x;
  pdl_wait_and_launch();
  if (vec >= kWidth / kVec) return;

  float values[kVec];
  Reader::load(table, 0, ws::max(0, ws::min(ids[blockIdx.x], kHeight - 1)), vec).decode(values);
#pragma unroll
  for (int i = 0; i < kVec; ++i) values[i] *= scale;
  Vector<float, kVec>::of(values).store(y + int64{blockIdx.x} * kWidth + vec * kVec);
}
