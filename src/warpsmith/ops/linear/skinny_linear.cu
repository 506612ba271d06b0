// y = residual + scale * (x W^T + bias) for a few tokens. A team of warps owns a few output columns for up to
// 32 tokens; its members split the rows' length, and their sums meet in shared memory in a fixed order.
#include "ops/linear/stack.cuh"
#include "ops/output.cuh"
#include "ops/tile_product.cuh"

using Element = ELEMENT;  // of x and the bias
using Out = OUTPUT;

constexpr int kBlockRows = kWarps / kTeam * kRows;

extern "C" __global__ void __launch_bounds__(kThreads)
    skinny_linear(const Element* x, int tokens, Stack weight, Bias<Element> bias, Output<Out> y, float scale) {
  // Rows of kTileRows times an odd number of words put a tile's 32 sums in 32 banks.
  __shared__ float partial[kTeam][kPassTokens][kBlockRows | kTileRows];
  const int team_row = warp_index() / kTeam * kRows;

  wait_for_weights(weight, kThreads);
  int first_row, rows;  // the block's, in the whole stack
  Weight::visit<kBlockRows>(
      weight.part, blockIdx.x, [&]<class Part>(Part, Matrix matrix, int block_row, int rows_above) {
        first_row = rows_above + block_row, rows = Part::kHeight - block_row;
        const auto load = [&](int, int row, int run) {
          return Rows<typename Part::Reader, kTiles>::template load<Part::kHeight, kTileRows>(matrix, 0, row, run);
        };
        const auto input = [&](int token) { return x + token * kWidth; };
        const Pass pass{0, block_row + team_row, warp_index() % kTeam, 0, tokens};
        TileProduct<Element, kWidth, decltype(load), decltype(input)> product(load, input, pass, [&] {
          if (kSettled) pdl_wait_and_launch();
        });
        product.multiply(pass, Pass{}, [&](int token, const float (&sums)[kTiles]) {
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile)
            partial[pass.member][token][team_row + tile * kTileRows + summed_row()] = sums[tile];
        });
      });
  sync_block();

#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * kBlockRows; i += kThreads) {
    const int token = i / kBlockRows, row = i % kBlockRows;
    if (row >= rows) continue;
    float total = bias.at(0, first_row + row);
#pragma unroll
    for (int part = 0; part < kTeam; ++part) total += partial[part][token][row];
    const int64 index = int64{token} * Weight::kHeight + first_row + row;
    y.store(index, y.base(index), scale, total);
  }
}
