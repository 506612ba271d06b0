// y = residual + scale * (x W^T + bias) by the skinny GEMM. Each row of the grid takes up to 32 tokens. A few warps own
// some output columns and split K between them. Their partial sums are added in shared memory, in a fixed order.
#include "ops/gemm/skinny_gemm.cuh"
#include "ops/linear/stack.cuh"

using Config = SkinnyConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, TOKEN_TILES, PREFETCH_NEXT>;
constexpr int kRows = Config::kRows, kRowTiles = Config::kRowTiles, kSplits = Config::kWarpsPerRow;

constexpr int kBlockRows = Config::kWarps / kSplits * kRows;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    skinny_linear(const Element* x, int all_tokens, Stack weight, Bias<Element> bias, Output<Out> y, float scale) {
  // Rows of kMmaRows times an odd number of words put a tile's 32 sums in 32 banks.
  __shared__ float partial[kSplits][Config::kPassTokens][kBlockRows | kMmaRows];
  const int first_token = blockIdx.y * Config::kPassTokens;
  const int tokens = ws::min(all_tokens - first_token, Config::kPassTokens);
  const int warp_row = warp_index() / kSplits * kRows;

  wait_for_weights(weight, Config::kThreads);
  int first_row, rows;  // the block's, in the whole stack
  Weight::visit(weight.part, blockIdx.x, [&]<class Part>(Part, Matrix matrix, int block, int rows_above) {
    const int block_row = block * kBlockRows;
    first_row = rows_above + block_row, rows = Part::kN - block_row;
    const auto load = [&](int, int row, int vec) {
      return Rows<typename Part::Reader, kRowTiles>::template load<Part::kN, kMmaRows>(matrix, 0, row, vec);
    };
    const auto input = [&](int token) { return x + (first_token + token) * kK; };
    const Pass pass{0, block_row + warp_row, warp_index() % kSplits, 0, tokens};
    SkinnyGemm<Config, Element, kK, decltype(load), decltype(input)> gemm(load, input, pass, [&] {
      if (kStaticWeights) pdl_wait_and_launch();
    });
    gemm.multiply(pass, Pass{}, [&](int token, const float (&acc)[kRowTiles]) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile)
        partial[pass.split][token][warp_row + tile * kMmaRows + acc_row()] = acc[tile];
    });
  });
  sync_block();

#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * kBlockRows; i += Config::kThreads) {
    const int token = i / kBlockRows, row = i % kBlockRows;
    if (row >= rows) continue;
    float total = bias.at(0, first_row + row);
#pragma unroll
    for (int part = 0; part < kSplits; ++part) total += partial[part][token][row];
    const int64 index = int64{first_token + token} * Weight::kN + first_row + row;
    y.store(index, y.base(index), scale, total);
  }
}
