// One head of one sequence in the engine's own cache, as `Stream` reads it. Tiles are loaded whole, and mended after.
#pragma once

#include "cache.cuh"
#include "tile.cuh"

namespace ws {

static_assert(kPageTokens % kTileRows == 0);

// The rows of the last position come from shared memory: the cache may not hold them yet.
struct PagedHead {
  const Stored *keys, *values;  // its rows in page 0
  const int* pages;
  int64 page_stride;
  int first, last;
  const Stored *last_key, *last_value;

  WS_DEVICE int page_at(int start) const { return start <= last ? pages[uint32(start) / kPageTokens] : 0; }
  WS_DEVICE int64 place(int page, uint32 start) const { return page * page_stride + start % kPageTokens * kWidth; }

  template <class Tile>
  WS_DEVICE void load(Tile& tile, int64 place) const {
    tile.load((Tile::kKeys ? keys : values) + place);
  }

  WS_DEVICE void prefetch_l2(int64 place) const {
    constexpr uint32 kBytes = kTileRows * kWidth * sizeof(Stored);
    prefetch(keys + place, kBytes);
    prefetch(values + place, kBytes);
  }

  template <class Tile>
  WS_DEVICE void mend(Tile& tile, int first_row, int last_row) const {
    if constexpr (Tile::kKeys) {
      if (last_row < kTileRows) tile.replace(last_row, last_key);
    } else if (first_row > 0 || last_row < kTileRows) {
      tile.clear_outside(first_row, last_row);
      tile.replace(last_row, last_value);
    }
  }
};

}  // namespace ws
