// The MoE layer's second half as a grouped GEMM: expert_out[assignment] = weight * (down . intermediate[row] + bias).
// A token's assignments lie in different tiles, so `moe_combine` adds them up.
#include "ops/moe/grouped_gemm.cuh"

using Intermediate = INTERMEDIATE_LOADER;
using Down = DOWN_LOADER;

struct Gemm : GroupedProblem<kHidden, kBlockN, ceil_div(kIntermediate, kBlockK)> {
  const Intermediate& intermediate;
  const Down& down;
  GivenRoutes routes;
  Bias<Element> bias;
  EXPERT_OUTPUT* expert_out;

  WS_DEVICE auto a(const Tile& tile, int k_tile) const { return rows_of(intermediate, tile, k_tile); }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return fetch_k_major<kBlockN>(down, tile.expert, tile.first_column, kHidden, k_tile);
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    const int assignment = assignment_at(row);
    return [this, expert = tile.expert, assignment, weight = routes.weight(ws::max(assignment, 0))](
               AccFragment fragment, Nothing) {
      fragment.add(bias, expert, kHidden);
#pragma unroll
      for (float& value : fragment.values) value *= weight;
      fragment.store(row_of(expert_out, assignment, kHidden), kHidden);
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    grouped_gemm_down(const __grid_constant__ Intermediate intermediate, const __grid_constant__ Down down,
                      SortedAssignments sorted, GivenRoutes routes, Bias<Element> bias, EXPERT_OUTPUT* expert_out) {
  run_gemm(Gemm{{{}, sorted}, intermediate, down, routes, bias, expert_out});
}
