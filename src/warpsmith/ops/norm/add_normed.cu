// y = scale * (residual + norm(x)), where a sublayer's norm comes after it. With two branches, x is the sum of their
// own norms. A block owns a token, and keeps it in registers throughout.
#include "ops/team.cuh"

using namespace ws;

constexpr int kWidth = WIDTH, kWarps = WARPS;
constexpr bool kBranched = BRANCHED;

constexpr int kRun = 4;
using Run = Vector<float, kRun>;
using Block = Team<kWarps * kWarp, kWarps * kWarp>;
constexpr int kSteps = (kWidth / kRun + Block::kLanes - 1) / Block::kLanes;

// A thread's share of a row, with zeros past its end.
struct Row {
  Run runs[kSteps];

  WS_DEVICE static int column(int step) { return (step * Block::kLanes + Block::lane()) * kRun; }

  WS_DEVICE static Row load(const float* row) {
    Row own;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      own.runs[step] = column(step) < kWidth ? Run::load(row + column(step)) : Run{};
    return own;
  }

  WS_DEVICE void store(float* row, float scale) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float scaled[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) scaled[i] = scale * runs[step][i];
      if (column(step) < kWidth) Run::of(scaled).store(row + column(step));
    }
  }

  WS_DEVICE float squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum = fmaf(runs[step][i], runs[step][i], sum);
    }
    return sum;
  }

  // Adds the norm of x, whose squares sum to `total` over the block.
  WS_DEVICE void add_normed(const Row& x, float total, const Row& gain, float epsilon) {
    const float factor = fast_rsqrt(total * (1.0f / kWidth) + epsilon);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float sums[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] = fmaf(x.runs[step][i] * factor, gain.runs[step][i], runs[step][i]);
      runs[step] = Run::of(sums);
    }
  }
};

extern "C" __global__ void __launch_bounds__(Block::kLanes)
    add_normed(const float* residual, const float* first, const float* second, const float* gains, float epsilon,
               const float* first_gains, float first_epsilon, const float* second_gains, float second_epsilon,
               float scale, float* y) {
  const int64 row = int64{blockIdx.x} * kWidth;
  const Row gain = Row::load(gains);
  const Row first_gain = kBranched ? Row::load(first_gains) : Row{};
  const Row second_gain = kBranched ? Row::load(second_gains) : Row{};
  pdl_wait_and_launch();

  Row result = Row::load(residual + row), x = Row::load(first + row);
  if constexpr (kBranched) {
    const Row one = x, other = Row::load(second + row);
    const float squares[] = {one.squares(), other.squares()}, totals = Block::sum(squares);
    x = Row{};
    x.add_normed(one, shuffle(totals, 0), first_gain, first_epsilon);
    x.add_normed(other, shuffle(totals, 1), second_gain, second_epsilon);
  }
  const float squares[] = {x.squares()};
  result.add_normed(x, shuffle(Block::sum(squares), 0), gain, epsilon);
  result.store(y + row, scale);
}
