// Prefill, first half: inner[row] = activation(gate . x[token], up . x[token]), with x gathered by the loads. A tile's
// front half is gate rows and its back half the same up rows. For the backward pass a row is the gates and then the
// ups.
#include "ops/moe/grouped.cuh"

using Gate = GATE_SOURCE;
using Up = UP_SOURCE;
constexpr bool kActivated = ACTIVATED;

struct Product : GroupedJob<kInner, kColumns / 2, ceil_div(kHidden, kSlice)> {
  static constexpr bool kPaired = true;
  const TokenRows& x;
  const Gate& gate;
  const Up& up;
  Bias<Element> gate_bias, up_bias;
  float alpha, limit;
  Element* inner;

  WS_DEVICE auto a(const Tile& tile, int slice) const { return rows_of(x, tile, slice); }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return both(along<kColumns / 2>(gate, tile.expert, tile.first_column, kInner, slice),
                along<kColumns / 2>(up, tile.expert, tile.first_column, kInner, slice));
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    return [this, expert = tile.expert, row](Strip gates, Strip ups) {
      gates.add(gate_bias, expert, kInner);
      ups.add(up_bias, expert, kInner);
      if constexpr (kActivated) {
#pragma unroll
        for (int i = 0; i < Strip::kCount; ++i) {
          gates.values[i] = activate<Activation::ACTIVATION>(gates.values[i], ups.values[i], alpha, limit);
        }
        gates.store(row_of(inner, row, kInner), kInner);
      } else {
        gates.store(row_of(inner, row, 2 * kInner), kInner);
        ups.store(row_of(inner + kInner, row, 2 * kInner), kInner);
      }
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    grouped_gemm_gate_up(const __grid_constant__ TokenRows x, const __grid_constant__ Gate gate,
                         const __grid_constant__ Up up, Grouping grouping, Bias<Element> gate_bias,
                         Bias<Element> up_bias, float alpha, float limit, Element* inner) {
  run(Product{{{}, grouping}, x, gate, up, gate_bias, up_bias, alpha, limit, inner});
}
