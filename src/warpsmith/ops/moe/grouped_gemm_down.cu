// Prefill, second half: products[pair] = weight * (down . inner[row] + bias). A token's pairs lie in different tiles,
// so `moe_combine` adds them up.
#include "ops/moe/grouped.cuh"

using Inner = INNER_SOURCE;
using Down = DOWN_SOURCE;

struct Product : GroupedJob<kHidden, kColumns, ceil_div(kInner, kSlice)> {
  const Inner& inner;
  const Down& down;
  GivenRoutes<ID, WEIGHT> routes;
  Bias<Element> bias;
  PRODUCT* products;

  WS_DEVICE auto a(const Tile& tile, int slice) const { return rows_of(inner, tile, slice); }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return along<kColumns>(down, tile.expert, tile.first_column, kHidden, slice);
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    const int pair = pair_at(row);
    return [this, expert = tile.expert, pair, weight = routes.weight(ws::max(pair, 0))](Strip strip, Nothing) {
      strip.add(bias, expert, kHidden);
#pragma unroll
      for (float& value : strip.values) value *= weight;
      strip.store(row_of(products, pair, kHidden), kHidden);
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    grouped_gemm_down(const __grid_constant__ Inner inner, const __grid_constant__ Down down, Grouping grouping,
                      GivenRoutes<ID, WEIGHT> routes, Bias<Element> bias, PRODUCT* products) {
  run(Product{{{}, grouping}, inner, down, routes, bias, products});
}
