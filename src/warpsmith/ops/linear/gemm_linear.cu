// y = residual + scale * (x W^T + bias) for many tokens, on the matrix core. W may be one part of a stack, so a
// row of y has `outputs` values.
#include "ops/matrix/core.cuh"

using namespace ws;
using namespace ws::core;

using Input = X_SOURCE;
using Weight = WEIGHT_SOURCE;
using Out = OUTPUT;
constexpr int kHeight = HEIGHT, kWidth = WIDTH;  // of W
constexpr bool kAligned = ALIGNED;               // whether its outputs are whole pieces of every row of y
constexpr bool kBiased = BIASED, kResidual = RESIDUAL;

// Tiles go down a band of so many before they go right, which keeps a wave's operands in L2.
constexpr int kBand = 16;

struct Product : PlainJob {
  static constexpr int kTilesAcross = ceil_div(kHeight, kColumns);
  const Input& x;
  const Weight& weight;
  int tokens, outputs;
  Bias<Element> bias;
  Output<Out> y;
  float scale;

  WS_DEVICE int tiles() const { return ceil_div(tokens, kRows) * kTilesAcross; }

  WS_DEVICE Tile tile(int index) const {
    const int above = index / (kBand * kTilesAcross) * kBand, place = index % (kBand * kTilesAcross);
    const int band = ws::min(kBand, ceil_div(tokens, kRows) - above), first = (above + place % band) * kRows;
    return {0, first, ws::min(kRows, tokens - first), place / band * kColumns, ceil_div(kWidth, kSlice)};
  }

  WS_DEVICE auto a(const Tile& tile, int slice) const { return along<kRows>(x, 0, tile.first_row, tokens, slice); }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return along<kColumns>(weight, 0, tile.first_column, kHeight, slice);
  }

  WS_DEVICE Vector<float, Strip::kCount> load(int token, const Strip& strip) const {
    return strip.load(kAligned && kResidual ? row_of(y.residual, token, outputs) : nullptr, kHeight);
  }

  WS_DEVICE auto epilogue(const Tile&, int token) const {
    return [this, token](Strip strip, const Vector<float, Strip::kCount>& residual) {
      if (kBiased) strip.add(bias, 0, kHeight);
#pragma unroll
      for (int i = 0; i < Strip::kCount; ++i) {
        const int64 index = int64{token} * outputs + strip.column(i);
        if (kAligned)
          strip.values[i] = fmaf(scale, strip.values[i], residual[i]);
        else if (token >= 0 && strip.column(i) < kHeight)
          y.store(index, y.base(index), scale, strip.values[i]);
      }
      if (kAligned) strip.store(row_of(y.values, token, outputs), kHeight);
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    gemm_linear(const __grid_constant__ Input x, const __grid_constant__ Weight weight, int tokens, int outputs,
                Bias<Element> bias, Output<Out> y, float scale) {
  run(Product{{}, x, weight, tokens, outputs, bias, y, scale});
}
