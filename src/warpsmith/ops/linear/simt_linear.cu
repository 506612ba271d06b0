// y = residual + scale * (x W^T + bias) for many tokens, without tensor cores. A block owns 128 output columns of
// one tile of tokens. Tiles vary fastest over the grid, so that those which read the same weights meet in the cache.
#include "ops/output.cuh"
#include "ops/staged_product.cuh"

using namespace ws;

using Arithmetic = ARITHMETIC;
using Reader = READER;
using Element = ELEMENT;  // of the bias
using Out = OUTPUT;
constexpr int kWidth = WIDTH;

// The weight's `height` rows give the columns from `first_column` on, of the `columns` that y and the bias have.
extern "C" __global__ void __launch_bounds__(kThreads)
    simt_linear(Arithmetic::Activations x, int tokens, Matrix weight, int height, int first_column, int columns,
                Bias<Element> bias, Output<Out> y, float scale) {
  const uint32 tiles = ceil_div(tokens, kTileTokens);
  const int first_token = blockIdx.x % tiles * kTileTokens, first_row = blockIdx.x / tiles * kRows;
  pdl_wait_and_launch();

  const StagedProduct<Arithmetic, Reader, Reader, kWidth> product(
      {weight, 0, first_row, height}, {weight, 0, first_row + kHalfRows, height}, x,
      ws::min(tokens - first_token, kTileTokens), [&](int token) { return first_token + token; });

  float biases[kLaneRows];
  const auto row = [&](int i) { return first_row + i * kWarp + lane_index(); };
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) biases[i] = bias.at(0, first_column + ws::min(row(i), height - 1));
  product.each([&](int token, const float (&sums)[kLaneRows]) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int64 index = int64{first_token + token} * columns + first_column + row(i);
      if (row(i) < height) y.store(index, y.base(index), scale, sums[i] + biases[i]);
    }
  });
}
