// y = residual + scale * (x W^T + bias) for many tokens, by the SIMT GEMM. A block owns 128 output columns of
// one tile of tokens. Tiles vary fastest over the grid, so that those which read the same weights meet in the cache.
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/simt_gemm.cuh"

using namespace ws;
using namespace ws::simt;

using Math = MATH;
using Reader = READER;
using Element = ELEMENT;  // of the bias
using Out = OUTPUT;
constexpr int kK = K, kTileTokens = TILE_TOKENS;

// The weight's `n` rows give the columns from `first_column` on, of the `columns` that y and the bias have.
extern "C" __global__ void __launch_bounds__(kThreads)
    simt_linear(Math::Activations x, int tokens, Matrix weight, int n, int first_column, int columns,
                Bias<Element> bias, Output<Out> y, float scale) {
  const uint32 tiles = ceil_div(tokens, kTileTokens);
  const int first_token = blockIdx.x % tiles * kTileTokens, first_row = blockIdx.x / tiles * kRows;
  pdl_wait_and_launch();

  const SimtGemm<Math, Reader, Reader, kK, kTileTokens> gemm(
      {weight, 0, first_row, n}, {weight, 0, first_row + kHalfRows, n}, x, ws::min(tokens - first_token, kTileTokens),
      [&](int token) { return first_token + token; });

  float biases[kLaneRows];
  const auto row = [&](int i) { return first_row + i * kWarp + lane_index(); };
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) biases[i] = bias.at(0, first_column + ws::min(row(i), n - 1));
  gemm.each([&](int token, const float (&acc)[kLaneRows]) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int64 index = int64{first_token + token} * columns + first_column + row(i);
      if (row(i) < n) y.store(index, y.base(index), scale, acc[i] + biases[i]);
    }
  });
}
