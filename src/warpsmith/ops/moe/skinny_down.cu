// Each expert once, second half: y[token][h] = sum over slots of weight * (down_h . inner[pair] + bias_h).
//
// A block owns a few outputs of every token, and its warps share out the experts; where those are few, a team
// splits each one's rows. The products stay in shared memory until the block sums each token's slots in
// order, so there is neither a combining launch nor an atomic sum.
#include "ops/moe/groups.cuh"
#include "ops/moe/store.cuh"

using Reader = READER;
using Out = OUTPUT;

extern "C" __global__ void __launch_bounds__(kThreads)
    skinny_down(const Element* inner, int tokens, Routes routes, Projection down, Output<Out> y, float scale,
                Store store) {
  __shared__ Groups groups;
  const auto products = static_cast<float (*)[kTeam][kRows]>(dynamic_shared());  // for each pair
  const int first_row = blockIdx.x * kRows;
  const Located downs{down, store};
  groups.build(routes, tokens * kTopK);
  groups.multiply<kInner, kTeam>(
      shuffle(warp_index(), 0), kWarps, [&](int member) { return Part{first_row, member}; },
      [&](int expert, int row, int run) {
        return Rows<Reader, kTiles>::load<kHidden, kTileRows>(downs.of(expert).weight, expert, row, run);
      },
      [] { pdl_wait_and_launch(); }, [&](int pair) { return inner + pair * kInner; },
      [&](const Pass& pass, int pair, const float (&sums)[kTiles]) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          products[pair][pass.member][tile * kTileRows + summed_row()] = sums[tile];
      });
  sync_block();

#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * kRows; i += kThreads) {
    const int token = i / kRows, row = first_row + i % kRows;
    if (row >= kHidden) continue;
    const float base = y.base(token * kHidden + row);
    float total = 0.0f;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const int pair = token * kTopK + slot, expert = routes.expert(pair);
      const float weight = routes.weight(pair);
      float product = down.bias.at(ws::max(expert, 0), row);
#pragma unroll
      for (int member = 0; member < kTeam; ++member) product += products[pair][member][i % kRows];
      total = expert == kNoExpert ? total : fmaf(weight, product, total);
    }
    y.store(token * kHidden + row, base, scale, total);
  }
}
