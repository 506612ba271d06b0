// Back through down and the activation. The product is dy[token] . down, which is the gradient of the inner values at
// weight 1. From it and a row's gates and ups, the epilogue makes
//
//   gate_up[row]         their gradients, in their place
//   weighted[row]        the inner values times the routing weight, for the gradient of down
//   shares[pair][strip]  a part of the routing weight's gradient
#include "ops/moe/grouped.cuh"

using Down = DOWN_SOURCE;
constexpr int kStrips = ceil_div(kInner, kStripColumns);

struct Product : GroupedJob<kInner, kColumns, ceil_div(kHidden, kSlice)> {
  static constexpr bool kAcrossB = true;
  const TokenRows& dy;
  const Down& down;
  GivenRoutes<ID, WEIGHT> routes;
  float alpha, limit;
  Element *gate_up, *weighted;
  float* shares;

  WS_DEVICE auto a(const Tile& tile, int slice) const { return rows_of(dy, tile, slice); }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return across<kColumns>(down, tile.expert, tile.first_column, slice * kSlice, kHidden);
  }

  struct Saved {
    Vector<Element, Strip::kCount> gates, ups;
  };
  WS_DEVICE Element* half_of(int row, int half) const { return row_of(gate_up + half * kInner, row, 2 * kInner); }
  WS_DEVICE Saved load(int row, const Strip& strip) const {
    return {strip.load(half_of(row, 0), kInner), strip.load(half_of(row, 1), kInner)};
  }

  WS_DEVICE auto epilogue(const Tile&, int row) const {
    const int pair = pair_at(row);
    return [this, row, pair, weight = routes.weight(ws::max(pair, 0))](Strip strip, const Saved& saved) {
      Strip of_gates = strip, of_ups = strip;
      float share = 0.0f;
#pragma unroll
      for (int i = 0; i < Strip::kCount; ++i) {
        const float gate = saved.gates[i], up = saved.ups[i], value = strip.values[i];
        const float inner = activate<Activation::ACTIVATION>(gate, up, alpha, limit);
        const Slopes slope = slopes<Activation::ACTIVATION>(gate, up, alpha, limit);
        share = fmaf(value, inner, share);
        of_gates.values[i] = weight * value * slope.gate;
        of_ups.values[i] = weight * value * slope.up;
        strip.values[i] = weight * inner;
      }
      of_gates.store(half_of(row, 0), kInner);
      of_ups.store(half_of(row, 1), kInner);
      strip.store(row_of(weighted, row, kInner), kInner);
      share = warp_sum<4>(share);
      if (pair >= 0 && strip.first < kInner && threadIdx.x % 4 == 0) {
        row_of(shares, pair, kStrips)[strip.first / kStripColumns] = share;
      }
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    intermediate_gradient(const __grid_constant__ TokenRows dy, const __grid_constant__ Down down, Grouping grouping,
                          GivenRoutes<ID, WEIGHT> routes, float alpha, float limit, Element* gate_up, Element* weighted,
                          float* shares) {
  run(Product{{{}, grouping}, dy, down, routes, alpha, limit, gate_up, weighted, shares});
}
