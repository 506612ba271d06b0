// gradient[expert] = left^T right, summed over that expert's assignments. One side is gathered from the tokens' rows,
// and the other is in sorted order already. An expert with no assignments takes one K tile of zeros.
#include "ops/moe/grouped_gemm.cuh"

using Left = LEFT_LOADER;
using Right = RIGHT_LOADER;
constexpr int kM = M, kN = N;

struct Gemm : ProblemDefaults {
  static constexpr bool kMnMajorA = true, kMnMajorB = true;
  static constexpr int kTilesM = ceil_div(kM, kBlockM), kTilesN = ceil_div(kN, kBlockN);
  const Left& left;
  const Right& right;
  const int* starts;
  Element* gradient;

  WS_DEVICE int tiles() const { return kExperts * kTilesM * kTilesN; }

  WS_DEVICE Tile tile(int index) const {
    const int expert = index / (kTilesM * kTilesN), first = index / kTilesN % kTilesM * kBlockM;
    const int k_tiles = ws::max(1, ceil_div(starts[expert + 1] - starts[expert], kBlockK));
    return {expert, first, ws::min(kBlockM, kM - first), index % kTilesN * kBlockN, k_tiles};
  }

  template <int kCount>
  WS_DEVICE auto assignments_of(const auto& loader, const Tile& tile, int first, int k_tile) const {
    return fetch_mn_major<kCount>(loader, 0, first, starts[tile.expert] + k_tile * kBlockK, starts[tile.expert + 1]);
  }
  WS_DEVICE auto a(const Tile& tile, int k_tile) const {
    return assignments_of<kBlockM>(left, tile, tile.first_row, k_tile);
  }
  WS_DEVICE auto b(const Tile& tile, int k_tile) const {
    return assignments_of<kBlockN>(right, tile, tile.first_column, k_tile);
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    Element* out = row_of(gradient + int64{tile.expert} * kM * kN, row, kN);
    return [out](const AccFragment& fragment, Nothing) { fragment.store(out, kN); };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    weight_gradient(const __grid_constant__ Left left, const __grid_constant__ Right right, SortedAssignments sorted,
                    Element* gradient) {
  run_gemm(Gemm{{}, left, right, sorted.starts, gradient});
}
