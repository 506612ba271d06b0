// y = x * gain / rms(x), for the products that cannot do it on the way in. A block owns a token, and keeps it
// in registers between the sum and the division.
#include "ops/team.cuh"

using namespace ws;

using Out = OUTPUT;
constexpr int kWidth = WIDTH, kWarps = WARPS;

constexpr int kRun = 8, kRuns = kWidth / kRun;
using Block = Team<kWarps * kWarp, kWarps * kWarp>;
constexpr int kSteps = (kRuns + Block::kLanes - 1) / Block::kLanes;

extern "C" __global__ void __launch_bounds__(Block::kLanes)
    rms_norm(const float* x, const float* gain, float epsilon, Out* y) {
  using Run = Vector<float, kRun>;
  const int64 row = int64{blockIdx.x} * kWidth;
  const auto column = [](int step) { return (step * Block::kLanes + Block::lane()) * kRun; };

  Run gains[kSteps], values[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    gains[step] = column(step) < kWidth ? Run::load(gain + column(step)) : Run{};
  pdl_wait_and_launch();

  float squares[1] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    values[step] = column(step) < kWidth ? Run::load(x + row + column(step)) : Run{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) squares[0] = fmaf(values[step][i], values[step][i], squares[0]);
  }
  const float factor = fast_rsqrt(shuffle(Block::sum(squares), 0) * (1.0f / kWidth) + epsilon);

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    float normed[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) normed[i] = values[step][i] * factor * gains[step][i];
    if (column(step) < kWidth) Vector<Out, kRun>::of(normed).store(y + row + column(step));
  }
}
