// y = x * weight / rms(x), for the kernels that cannot fuse the norm. A block owns a token, and keeps it in registers
// between the sum and the division.
#include "ops/thread_group.cuh"

using namespace ws;

using Out = OUTPUT;
constexpr int kWidth = WIDTH, kWarps = WARPS;

constexpr int kVec = 8, kVecs = kWidth / kVec;
using Block = ThreadGroup<kWarps * kWarp, kWarps * kWarp>;
constexpr int kSteps = (kVecs + Block::kLanes - 1) / Block::kLanes;

extern "C" __global__ void __launch_bounds__(Block::kLanes)
    rms_norm(const float* x, const float* weight, float epsilon, Out* y) {
  using Vec = Vector<float, kVec>;
  const int64 row = int64{blockIdx.x} * kWidth;
  const auto column = [](int step) { return (step * Block::kLanes + Block::lane()) * kVec; };

  Vec weights[kSteps], values[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    weights[step] = column(step) < kWidth ? Vec::load(weight + column(step)) : Vec{};
  pdl_wait_and_launch();

  float squares[1] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    values[step] = column(step) < kWidth ? Vec::load(x + row + column(step)) : Vec{};
#pragma unroll
    for (int i = 0; i < kVec; ++i) squares[0] = fmaf(values[step][i], values[step][i], squares[0]);
  }
  const float factor = fast_rsqrt(shuffle(Block::sum(squares), 0) * (1.0f / kWidth) + epsilon);

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float normed[kVec];
#pragma unroll
    for (int i = 0; i < kVec; ++i) normed[i] = values[step][i] * factor * weights[step][i];
    if (column(step) < kWidth) Vector<Out, kVec>::of(normed).store(y + row + column(step));
  }
}
