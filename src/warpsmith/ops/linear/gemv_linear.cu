// y = residual + scale * (norm(x) W^T + bias) for one token. A team of warps owns a few outputs and streams
// their rows. The weights are in flight before the previous kernel has produced x.
// A GPU with no tensor cores gives it a few tokens, one for each row of the grid.
#include "ops/linear/folded_router.cuh"
#include "ops/linear/stack.cuh"
#include "ops/output.cuh"
#include "ops/warp_product.cuh"

using In = INPUT;         // of x
using Element = ELEMENT;  // of the bias
using Out = OUTPUT;
constexpr bool kNormed = NORMED;
constexpr int kExperts = EXPERTS, kBlockExperts = BLOCK_EXPERTS;  // of a folded router, if there is one
constexpr int kRouterBlocks = ceil_div(kExperts, kBlockExperts);

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS_PER_SM)
    gemv_linear(const In* values, const float* gain, float epsilon, Stack weight, Bias<Element> bias, Output<Out> y,
                float scale, FoldedRouter router) {
  if constexpr (kExperts > 0) {
    if (blockIdx.x < kRouterBlocks) {
      return score_experts<In, kThreads, kBlockExperts, kExperts, Weight::kHeight, kWidth>(router, y.residual, values,
                                                                                           blockIdx.x);
    }
  }
  wait_for_weights(weight, kThreads);
  Weight::visit<kBlockRows>(
      weight.part, blockIdx.x - kRouterBlocks, [&]<class Part>(Part, Matrix matrix, int block_row, int rows_above) {
        const int first_row = block_row + OwnTeam::index() * kRows;
        const int row = rows_above + first_row + OwnTeam::lane();
        const int index = blockIdx.y * Weight::kHeight + row;
        const bool stores = OwnTeam::lane() < kRows && first_row + OwnTeam::lane() < Part::kHeight;
        Input<In, Weight::kRun, kWidth, kNormed> x(values + blockIdx.y * kWidth, gain);

        float sums[kRows] = {}, offset = 0.0f, base = 0.0f;
        warp_product<kWidth / Weight::kRun>(
            sums, x,
            [&](int run) {
              return Rows<typename Part::Reader, kRows>::template load<Part::kHeight>(matrix, 0, first_row, run);
            },
            [&] {
              if (stores) offset = bias.at(0, row);
              if (kSettled) pdl_wait_and_launch();
              x.fetch();
              if (stores) base = y.base(index);
              x.commit();
            });

        const float total = OwnTeam::sum(sums) * x.factor(epsilon);
        if (stores) y.store(index, base, scale, total + offset);
      });
}
