// The backward pass through gate and up: expert_out[assignment] = (d_gate, d_up)[row] . (gate, up), for `moe_combine`
// to add up. K runs over the rows of gate, and then over those of up.
#include "ops/moe/grouped_gemm.cuh"

using Gradients = GRADIENT_LOADER;
using Weight = WEIGHT_LOADER;
constexpr int kHalfKTiles = ceil_div(kIntermediate, kBlockK);

struct Gemm : GroupedProblem<kHidden, kBlockN, 2 * kHalfKTiles> {
  static constexpr bool kMnMajorB = true;
  const Gradients &d_gate, &d_up;
  const Weight &gate, &up;
  EXPERT_OUTPUT* expert_out;

  WS_DEVICE auto a(const Tile& tile, int k_tile) const {
    return rows_of(k_tile < kHalfKTiles ? d_gate : d_up, tile, k_tile % kHalfKTiles);
  }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return fetch_mn_major<kBlockN>(k_tile < kHalfKTiles ? gate : up, tile.expert, tile.first_column,
                                   k_tile % kHalfKTiles * kBlockK, kIntermediate);
  }

  WS_DEVICE auto epilogue(const Tile&, int row) const {
    return [out = row_of(expert_out, assignment_at(row), kHidden)](const AccFragment& fragment, Nothing) {
      fragment.store(out, kHidden);
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    input_gradient(const __grid_constant__ Gradients d_gate, const __grid_constant__ Gradients d_up,
                   const __grid_constant__ Weight gate, const __grid_constant__ Weight up, SortedAssignments sorted,
                   EXPERT_OUTPUT* expert_out) {
  run_gemm(Gemm{{{}, sorted}, d_gate, d_up, gate, up, expert_out});
}
