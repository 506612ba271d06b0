// Prefill without tensor cores, second half: products[pair][h] = down_h . inner[pair].
//
// A block owns 128 outputs of one tile of pairs. A token's pairs lie in different blocks, so `moe_combine` adds them
// up.
#include "ops/moe/pair_tile.cuh"
#include "ops/staged_product.cuh"

using Arithmetic = ARITHMETIC;
using Reader = READER;

extern "C" __global__ void __launch_bounds__(kThreads)
    simt_down(Arithmetic::Activations inner, Sorted sorted, Projection down, float* products) {
  pdl_wait_and_launch();
  const PairTile tile = sorted.tiles[blockIdx.y];
  if (tile.size == 0) return;
  const int* pairs = sorted.pairs + tile.first;
  const int first_row = blockIdx.x * kRows;

  const StagedProduct<Arithmetic, Reader, Reader, kInner> product(
      {down.weight, tile.expert, first_row, kHidden}, {down.weight, tile.expert, first_row + kHalfRows, kHidden}, inner,
      tile.size, [&](int i) { return pairs[i]; });

  product.each([&](int token, const float (&sums)[kLaneRows]) {
    float* own = products + int64{pairs[token]} * kHidden;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = first_row + i * kWarp + lane_index();
      if (kHidden % kRows == 0 || row < kHidden) own[row] = sums[i];
    }
  });
}
