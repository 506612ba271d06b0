// The MoE layer's first half as a grouped GEMM: intermediate[row] = activate(gate . x[token], up . x[token]). The
// loader gathers x. A tile's front half is gate rows and its back half the same up rows. For the backward pass nothing
// is activated, and a row is the gates and then the ups.
#include "ops/moe/grouped_gemm.cuh"

using Gate = GATE_LOADER;
using Up = UP_LOADER;
constexpr bool kActivated = ACTIVATED;

struct Gemm : GroupedProblem<kIntermediate, kBlockN / 2, ceil_div(kHidden, kBlockK)> {
  static constexpr bool kPaired = true;
  const TokenRows& x;
  const Gate& gate;
  const Up& up;
  Bias<Element> gate_bias, up_bias;
  float alpha, limit;
  Element* intermediate;

  WS_DEVICE auto a(const Tile& tile, int k_tile) const { return rows_of(x, tile, k_tile); }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return concatenate(fetch_k_major<kBlockN / 2>(gate, tile.expert, tile.first_column, kIntermediate, k_tile),
                       fetch_k_major<kBlockN / 2>(up, tile.expert, tile.first_column, kIntermediate, k_tile));
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    return [this, expert = tile.expert, row](AccFragment gates, AccFragment ups) {
      gates.add(gate_bias, expert, kIntermediate);
      ups.add(up_bias, expert, kIntermediate);
      if constexpr (kActivated) {
#pragma unroll
        for (int i = 0; i < AccFragment::kCount; ++i) {
          gates.values[i] = activate<Activation::ACTIVATION>(gates.values[i], ups.values[i], alpha, limit);
        }
        gates.store(row_of(intermediate, row, kIntermediate), kIntermediate);
      } else {
        gates.store(row_of(intermediate, row, 2 * kIntermediate), kIntermediate);
        ups.store(row_of(intermediate + kIntermediate, row, 2 * kIntermediate), kIntermediate);
      }
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    grouped_gemm_gate_up(const __grid_constant__ TokenRows x, const __grid_constant__ Gate gate,
                         const __grid_constant__ Up up, SortedAssignments sorted, Bias<Element> gate_bias,
                         Bias<Element> up_bias, float alpha, float limit, Element* intermediate) {
  run_gemm(Gemm{{{}, sorted}, x, gate, up, gate_bias, up_bias, alpha, limit, intermediate});
}
