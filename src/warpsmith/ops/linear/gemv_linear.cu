// y = residual + scale * (norm(x) W^T + bias) by the GEMV. Each row of the grid takes one token.
#include "ops/linear/gemv.cuh"

using Config = GemvConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, SMEM_INPUT, GROUPS_PER_WARP>;

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    gemv_linear(const In* x, const float* norm_weight, float epsilon, Stack weight, Bias<Element> bias, Output<Out> y,
                float scale, FoldedRouter router) {
  if (scored_experts<Config::kThreads>(router, y.residual, x)) return;
  wait_for_weights(weight, Config::kThreads);
  Weight::visit(weight.part, blockIdx.x - kRouterBlocks, [&]<class Part>(Part, Matrix matrix, int block, int above) {
    gemv_block<Config, Part>({x, norm_weight, epsilon}, blockIdx.y, matrix, block, above, {bias, y, scale});
  });
}
