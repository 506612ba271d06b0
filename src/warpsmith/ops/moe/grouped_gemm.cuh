// What the MoE layer's grouped GEMMs share. Their rows of M are the assignments, sorted by expert.
#pragma once

#include "ops/gemm/gemm.cuh"
#include "ops/moe/common.cuh"

using namespace ws::gemm;

// The tiles of a result that is kWidth wide. Neighbours share their assignments, and then their expert's weights.
template <int kWidth, int kTileN, int kKTiles>
struct GroupedProblem : ProblemDefaults {
  static constexpr int kTilesN = ceil_div(kWidth, kTileN);
  static constexpr bool kDynamic = true;  // since an expert's last tile is quicker
  SortedAssignments sorted;

  WS_DEVICE uint32* tile_counter() const { return sorted.tile_counter; }
  WS_DEVICE int tiles() const { return *sorted.tile_count * kTilesN; }

  WS_DEVICE Tile tile(int index) const {
    const ExpertTile assignments = sorted.tiles[index / kTilesN];
    return {assignments.expert, assignments.first, assignments.size, index % kTilesN * kTileN, kKTiles};
  }

  WS_DEVICE static auto rows_of(const auto& loader, const Tile& tile, int k_tile) {
    return fetch_k_major<kBlockM>(loader, 0, tile.first_row, tile.first_row + tile.rows, k_tile);
  }

  WS_DEVICE int assignment_at(int row) const { return row < 0 ? -1 : sorted.assignments[row]; }
};

// Rows of x, or of the result's gradient, for each sorted assignment.
using TokenRows = CpAsyncLoader<kHidden, kTopK>;
