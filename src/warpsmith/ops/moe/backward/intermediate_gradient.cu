// The backward pass through down and the activation. The GEMM is dy[token] . down, which is the gradient of the
// intermediate values at a routing weight of 1. From it and a row's gates and ups, the epilogue writes:
//
//   gate_up[row]                            their gradients, in their place
//   weighted[row]                           the intermediate values times the routing weight, for down's gradient
//   weight_partials[assignment][fragment]   a part of the routing weight's gradient
#include "ops/moe/grouped_gemm.cuh"

using Down = DOWN_LOADER;
constexpr int kFragments = ceil_div(kIntermediate, kFragmentColumns);

struct Gemm : GroupedProblem<kIntermediate, kBlockN, ceil_div(kHidden, kBlockK)> {
  static constexpr bool kMnMajorB = true;
  const TokenRows& dy;
  const Down& down;
  GivenRoutes routes;
  float alpha, limit;
  Element *gate_up, *weighted;
  float* weight_partials;

  WS_DEVICE auto a(const Tile& tile, int k_tile) const { return rows_of(dy, tile, k_tile); }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return fetch_mn_major<kBlockN>(down, tile.expert, tile.first_column, k_tile * kBlockK, kHidden);
  }

  struct Saved {
    Vector<Element, AccFragment::kCount> gates, ups;
  };
  WS_DEVICE Element* half_of(int row, int half) const {
    return row_of(gate_up + half * kIntermediate, row, 2 * kIntermediate);
  }
  WS_DEVICE Saved load(int row, const AccFragment& fragment) const {
    return {fragment.load(half_of(row, 0), kIntermediate), fragment.load(half_of(row, 1), kIntermediate)};
  }

  WS_DEVICE auto epilogue(const Tile&, int row) const {
    const int assignment = assignment_at(row);
    return [this, row, assignment, weight = routes.weight(ws::max(assignment, 0))](AccFragment fragment,
                                                                                   const Saved& saved) {
      AccFragment d_gate = fragment, d_up = fragment;
      float partial = 0.0f;
#pragma unroll
      for (int i = 0; i < AccFragment::kCount; ++i) {
        const float gate = saved.gates[i], up = saved.ups[i], value = fragment.values[i];
        const float intermediate = activate<Activation::ACTIVATION>(gate, up, alpha, limit);
        const Slopes slope = slopes<Activation::ACTIVATION>(gate, up, alpha, limit);
        partial = fmaf(value, intermediate, partial);
        d_gate.values[i] = weight * value * slope.gate;
        d_up.values[i] = weight * value * slope.up;
        fragment.values[i] = weight * intermediate;
      }
      d_gate.store(half_of(row, 0), kIntermediate);
      d_up.store(half_of(row, 1), kIntermediate);
      fragment.store(row_of(weighted, row, kIntermediate), kIntermediate);
      partial = warp_sum<4>(partial);
      if (assignment >= 0 && fragment.first < kIntermediate && threadIdx.x % 4 == 0) {
        row_of(weight_partials, assignment, kFragments)[fragment.first / kFragmentColumns] = partial;
      }
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    intermediate_gradient(const __grid_constant__ TokenRows dy, const __grid_constant__ Down down,
                          SortedAssignments sorted, GivenRoutes routes, float alpha, float limit, Element* gate_up,
                          Element* weighted, float* weight_partials) {
  run_gemm(Gemm{{{}, sorted}, dy, down, routes, alpha, limit, gate_up, weighted, weight_partials});
}
