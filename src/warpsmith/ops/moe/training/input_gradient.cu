// Back through gate and up: products[pair] = gradients[row] . (gate, up), for `moe_combine` to add up. The terms are
// the gate's rows and then those of up.
#include "ops/moe/grouped.cuh"

using Gradients = GRADIENT_SOURCE;
using Weight = WEIGHT_SOURCE;
constexpr int kHalfSlices = ceil_div(kInner, kSlice);

struct Product : GroupedJob<kHidden, kColumns, 2 * kHalfSlices> {
  static constexpr bool kAcrossB = true;
  const Gradients &of_gates, &of_ups;
  const Weight &gate, &up;
  PRODUCT* products;

  WS_DEVICE auto a(const Tile& tile, int slice) const {
    return rows_of(slice < kHalfSlices ? of_gates : of_ups, tile, slice % kHalfSlices);
  }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return across<kColumns>(slice < kHalfSlices ? gate : up, tile.expert, tile.first_column,
                            slice % kHalfSlices * kSlice, kInner);
  }

  WS_DEVICE auto epilogue(const Tile&, int row) const {
    return [own = row_of(products, pair_at(row), kHidden)](const Strip& strip, Nothing) { strip.store(own, kHidden); };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    input_gradient(const __grid_constant__ Gradients of_gates, const __grid_constant__ Gradients of_ups,
                   const __grid_constant__ Weight gate, const __grid_constant__ Weight up, Grouping grouping,
                   PRODUCT* products) {
  run(Product{{{}, grouping}, of_gates, of_ups, gate, up, products});
}
