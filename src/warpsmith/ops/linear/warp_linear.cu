// y = residual + scale * (norm(x) W^T + bias) for one token. A team of warps owns a few outputs and streams
// their rows. The weights are in flight before the previous kernel has produced x.
#include "ops/output.cuh"
#include "ops/prefetch.cuh"
#include "ops/tiles.cuh"
#include "ops/warp_product.cuh"

using namespace ws;

using Reader = READER;
using In = INPUT;         // of x
using Element = ELEMENT;  // of the bias
using Out = OUTPUT;
constexpr int kWidth = WIDTH, kHeight = HEIGHT;  // W is [kHeight, kWidth]
constexpr bool kNormed = NORMED;

extern "C" __global__ void __launch_bounds__(kThreads)
    warp_linear(Input<In, kWidth, kNormed> x, float epsilon, Matrix weight, Bias<Element> bias, Output<Out> y,
                float scale, Upcoming upcoming) {
  using Team = ws::Team<kWarps, kTeam>;
  using Weights = Rows<Reader, kRows>;
  const int first_row = (blockIdx.x * Team::kPerBlock + Team::index()) * kRows;
  const int row = first_row + Team::lane();
  const bool stores = Team::lane() < kRows && row < kHeight;

  float sums[kRows + kNormed] = {}, offset = 0.0f, base = 0.0f;
  walk_runs<Team, kWidth / Reader::kRun, kDepth>(
      [&](int run) { return Weights::load<kHeight>(weight, 0, first_row, run); },
      [&] {
        if (stores) offset = bias.at(0, row);
        x.prefetch_gain();
        prefetch_share(upcoming);
        wait_for_inputs();
        if (stores) base = y.base(row);
      },
      [&](const Weights& rows, int run, float share) { x.multiply(rows, run, share, sums); });

  const float total = x.normalise<kRows>(Team::sum(sums), epsilon);
  if (stores) y.store(row, base, scale, total + offset);
}
