// y = residual + scale * (x W^T + bias) for many tokens, by the GEMM. W may be one part of a stack, so a row of y has
// `outputs` values.
#include "ops/gemm/gemm.cuh"

using namespace ws;
using namespace ws::gemm;

using Input = X_LOADER;
using Weight = WEIGHT_LOADER;
using Out = OUTPUT;
constexpr int kN = N, kK = K;       // of W
constexpr bool kAligned = ALIGNED;  // whether its outputs are whole chunks of every row of y
constexpr bool kBiased = BIASED, kResidual = RESIDUAL;

// Tiles are rasterised in groups of so many along M, which keeps a wave's operands in L2.
constexpr int kGroupM = 16;

struct Gemm : ProblemDefaults {
  static constexpr int kTilesN = ceil_div(kN, kBlockN);
  const Input& x;
  const Weight& weight;
  int tokens, outputs;
  Bias<Element> bias;
  Output<Out> y;
  float scale;

  WS_DEVICE int tiles() const { return ceil_div(tokens, kBlockM) * kTilesN; }

  WS_DEVICE Tile tile(int index) const {
    const int above = index / (kGroupM * kTilesN) * kGroupM, place = index % (kGroupM * kTilesN);
    const int group_m = ws::min(kGroupM, ceil_div(tokens, kBlockM) - above),
              first = (above + place % group_m) * kBlockM;
    return {0, first, ws::min(kBlockM, tokens - first), place / group_m * kBlockN, ceil_div(kK, kBlockK)};
  }

  WS_DEVICE auto a(const Tile& tile, int k_tile) const {
    return fetch_k_major<kBlockM>(x, 0, tile.first_row, tokens, k_tile);
  }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return fetch_k_major<kBlockN>(weight, 0, tile.first_column, kN, k_tile);
  }

  WS_DEVICE Vector<float, AccFragment::kCount> load(int token, const AccFragment& fragment) const {
    return fragment.load(kAligned && kResidual ? row_of(y.residual, token, outputs) : nullptr, kN);
  }

  WS_DEVICE auto epilogue(const Tile&, int token) const {
    return [this, token](AccFragment fragment, const Vector<float, AccFragment::kCount>& residual) {
      if (kBiased) fragment.add(bias, 0, kN);
#pragma unroll
      for (int i = 0; i < AccFragment::kCount; ++i) {
        const int64 index = int64{token} * outputs + fragment.column(i);
        if (kAligned)
          fragment.values[i] = fmaf(scale, fragment.values[i], residual[i]);
        else if (token >= 0 && fragment.column(i) < kN)
          y.store(index, y.base(index), scale, fragment.values[i]);
      }
      if (kAligned) fragment.store(row_of(y.values, token, outputs), kN);
    };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    gemm_linear(const __grid_constant__ Input x, const __grid_constant__ Weight weight, int tokens, int outputs,
                Bias<Element> bias, Output<Out> y, float scale) {
  run_gemm(Gemm{{}, x, weight, tokens, outputs, bias, y, scale});
}
