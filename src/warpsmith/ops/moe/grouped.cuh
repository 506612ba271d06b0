// What the MoE kernels on the matrix core share. Their rows are the pairs, sorted by expert.
#pragma once

#include "ops/matrix/core.cuh"
#include "ops/moe/grouping.cuh"

using namespace ws::core;

// The tiles of a result that is kWidth wide. Neighbours share their pairs, and then their expert's weights.
template <int kWidth, int kTileWidth, int kSlices>
struct GroupedJob : PlainJob {
  static constexpr int kTilesAcross = ceil_div(kWidth, kTileWidth);
  static constexpr bool kOnDemand = true;  // since an expert's last tile is quicker
  Grouping grouping;

  WS_DEVICE uint32* drawn() const { return grouping.drawn; }
  WS_DEVICE int tiles() const { return *grouping.tile_count * kTilesAcross; }

  WS_DEVICE Tile tile(int index) const {
    const PairTile pairs = grouping.tiles[index / kTilesAcross];
    return {pairs.expert, pairs.first, pairs.size, index % kTilesAcross * kTileWidth, kSlices};
  }

  WS_DEVICE static auto rows_of(const auto& source, const Tile& tile, int slice) {
    return along<kRows>(source, 0, tile.first_row, tile.first_row + tile.rows, slice);
  }

  WS_DEVICE int pair_at(int row) const { return row < 0 ? -1 : grouping.pairs[row]; }
};

// Rows of x, or of the result's gradient, for each sorted pair.
using TokenRows = CpAsyncLoader<kHidden, kTopK>;
