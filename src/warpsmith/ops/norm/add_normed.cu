// y = scale * (residual + norm(x)), for a sublayer with a post-norm. With two branches, x is the sum of the two, each
// after a norm. A block owns a token, and keeps it in registers throughout.
#include "ops/thread_group.cuh"

using namespace ws;

constexpr int kWidth = WIDTH, kWarps = WARPS;
constexpr bool kBranched = BRANCHED;

constexpr int kVec = 4;
using Vec = Vector<float, kVec>;
using Block = ThreadGroup<kWarps * kWarp, kWarps * kWarp>;
constexpr int kSteps = (kWidth / kVec + Block::kLanes - 1) / Block::kLanes;

// A thread's share of a row, with zeros past its end.
struct Row {
  Vec vecs[kSteps];

  WS_DEVICE static int column(int step) { return (step * Block::kLanes + Block::lane()) * kVec; }

  WS_DEVICE static Row load(const float* row) {
    Row result;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      result.vecs[step] = column(step) < kWidth ? Vec::load(row + column(step)) : Vec{};
    return result;
  }

  WS_DEVICE void store(float* row, float scale) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float scaled[kVec];
#pragma unroll
      for (int i = 0; i < kVec; ++i) scaled[i] = scale * vecs[step][i];
      if (column(step) < kWidth) Vec::of(scaled).store(row + column(step));
    }
  }

  WS_DEVICE float squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kVec; ++i) sum = fmaf(vecs[step][i], vecs[step][i], sum);
    }
    return sum;
  }

  // Adds the norm of x, whose squares sum to `total` over the block.
  WS_DEVICE void add_normed(const Row& x, float total, const Row& weight, float epsilon) {
    const float factor = fast_rsqrt(total * (1.0f / kWidth) + epsilon);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      float sums[kVec];
#pragma unroll
      for (int i = 0; i < kVec; ++i) sums[i] = fmaf(x.vecs[step][i] * factor, weight.vecs[step][i], vecs[step][i]);
      vecs[step] = Vec::of(sums);
    }
  }
};

extern "C" __global__ void __launch_bounds__(Block::kLanes)
    add_normed(const float* residual, const float* first, const float* second, const float* weights, float epsilon,
               const float* first_weights, float first_epsilon, const float* second_weights, float second_epsilon,
               float scale, float* y) {
  const int64 row = int64{blockIdx.x} * kWidth;
  const Row weight = Row::load(weights);
  const Row first_weight = kBranched ? Row::load(first_weights) : Row{};
  const Row second_weight = kBranched ? Row::load(second_weights) : Row{};
  pdl_wait_and_launch();

  Row result = Row::load(residual + row), x = Row::load(first + row);
  if constexpr (kBranched) {
    const Row one = x, other = Row::load(second + row);
    const float squares[] = {one.squares(), other.squares()}, totals = Block::sum(squares);
    x = Row{};
    x.add_normed(one, shuffle(totals, 0), first_weight, first_epsilon);
    x.add_normed(other, shuffle(totals, 1), second_weight, second_epsilon);
  }
  const float squares[] = {x.squares()};
  result.add_normed(x, shuffle(Block::sum(squares), 0), weight, epsilon);
  result.store(y + row, scale);
}
