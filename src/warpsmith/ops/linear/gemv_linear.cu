// y = residual + scale * (norm(x) W^T + bias) for one token, by the GEMV. A group of lanes owns a few outputs and
// streams their rows, which are in flight before the previous kernel has produced x. A GPU with no tensor cores
// gives this kernel a few tokens, one for each row of the grid.
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/gemv.cuh"
#include "ops/linear/folded_router.cuh"
#include "ops/linear/stack.cuh"

using Config = GemvConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, SMEM_INPUT, GROUPS_PER_WARP>;
using Group = Config::Group;
constexpr int kRows = Config::kRows;

using In = INPUT;         // of x
using Element = ELEMENT;  // of the bias
using Out = OUTPUT;
constexpr bool kNormed = NORMED;
constexpr int kExperts = EXPERTS, kBlockExperts = BLOCK_EXPERTS;  // of a folded router, if there is one
constexpr int kRouterBlocks = ceil_div(kExperts, kBlockExperts);

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    gemv_linear(const In* values, const float* norm_weight, float epsilon, Stack weight, Bias<Element> bias,
                Output<Out> y, float scale, FoldedRouter router) {
  if constexpr (kExperts > 0) {
    if (blockIdx.x < kRouterBlocks) {
      return score_experts<In, Config::kThreads, kBlockExperts, kExperts, Weight::kN, kK>(router, y.residual, values,
                                                                                          blockIdx.x);
    }
  }
  wait_for_weights(weight, Config::kThreads);
  Weight::visit<Config::kBlockRows>(
      weight.part, blockIdx.x - kRouterBlocks, [&]<class Part>(Part, Matrix matrix, int block_row, int rows_above) {
        const int first_row = block_row + Group::index() * kRows;
        const int row = rows_above + first_row + Group::lane();
        const int index = blockIdx.y * Weight::kN + row;
        const bool stores = Group::lane() < kRows && first_row + Group::lane() < Part::kN;
        Config::Input<In, Weight::kVec, kK, kNormed> x(values + blockIdx.y * kK, norm_weight);

        float acc[kRows] = {}, offset = 0.0f, base = 0.0f;
        gemv<Config, kK / Weight::kVec>(
            acc, x,
            [&](int vec) {
              return Rows<typename Part::Reader, kRows>::template load<Part::kN>(matrix, 0, first_row, vec);
            },
            [&] {
              if (stores) offset = bias.at(0, row);
              if (kStaticWeights) pdl_wait_and_launch();
              x.fetch();
              if (stores) base = y.base(index);
              x.commit();
            });

        const float total = Group::sum(acc) * x.inverse_rms(epsilon);
        if (stores) y.store(index, base, scale, total + offset);
      });
}
