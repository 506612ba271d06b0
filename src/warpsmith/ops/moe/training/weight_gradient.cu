// gradient[expert] = left^T right, summed over that expert's pairs. One side is gathered from the tokens' rows, and
// the other is in sorted order already. An expert with no pairs takes one slice of zeros.
#include "ops/moe/grouped.cuh"

using Left = LEFT_SOURCE;
using Right = RIGHT_SOURCE;
constexpr int kHeight = HEIGHT, kWidth = WIDTH;

struct Product : PlainJob {
  static constexpr bool kAcrossA = true, kAcrossB = true;
  static constexpr int kTilesDown = ceil_div(kHeight, kRows), kTilesAcross = ceil_div(kWidth, kColumns);
  const Left& left;
  const Right& right;
  const int* starts;
  Element* gradient;

  WS_DEVICE int tiles() const { return kExperts * kTilesDown * kTilesAcross; }

  WS_DEVICE Tile tile(int index) const {
    const int expert = index / (kTilesDown * kTilesAcross), first = index / kTilesAcross % kTilesDown * kRows;
    const int slices = ws::max(1, ceil_div(starts[expert + 1] - starts[expert], kSlice));
    return {expert, first, ws::min(kRows, kHeight - first), index % kTilesAcross * kColumns, slices};
  }

  template <int kCount>
  WS_DEVICE auto pairs_of(const auto& source, const Tile& tile, int first, int slice) const {
    return across<kCount>(source, 0, first, starts[tile.expert] + slice * kSlice, starts[tile.expert + 1]);
  }
  WS_DEVICE auto a(const Tile& tile, int slice) const { return pairs_of<kRows>(left, tile, tile.first_row, slice); }
  WS_DEVICE auto b(const Tile& tile, int slice) const {
    return pairs_of<kColumns>(right, tile, tile.first_column, slice);
  }

  WS_DEVICE auto epilogue(const Tile& tile, int row) const {
    Element* own = row_of(gradient + int64{tile.expert} * kHeight * kWidth, row, kWidth);
    return [own](const Strip& strip, Nothing) { strip.store(own, kWidth); };
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    weight_gradient(const __grid_constant__ Left left, const __grid_constant__ Right right, Grouping grouping,
                    Element* gradient) {
  run(Product{{}, left, right, grouping.starts, gradient});
}
