// One head of one sequence in a caller's cache, as `Stream` reads it: of any strides, with pages of any size or none.
//
// A row that is not visible is loaded as the nearest that is. So nothing else is read, and no tile needs mending.
#pragma once

#include "cache.cuh"
#include "tile.cuh"

namespace ws {

struct StridedHead {
  static constexpr bool kPaged = kPageTokens > 0;
  static constexpr bool kTilesCrossPages = kPageTokens % kTileRows != 0;  // then lane r looks up the page of row r
  static constexpr uint32 kSlots = kPaged ? kPageTokens : 1u << 31;

  struct Place {
    uint32 page;
    int start;
  };

  const Stored *keys, *values;  // its rows in page 0, or in this sequence if there are no pages
  Strides key_strides, value_strides;
  const int* pages;
  uint32 last_page;  // of the whole cache: a wrong number in the table reads this one
  int first, last;

  WS_DEVICE static int64 origin(const Strides& strides, int64 sequence, int head) {
    return (kPaged ? 0 : sequence * strides.outer) + head * strides.head;
  }

  WS_DEVICE uint32 nearest(int position) const { return ws::min(ws::max(position, first), last); }

  WS_DEVICE int page_at(int start) const {
    if (!kPaged || start > last) return 0;
    return pages[(kTilesCrossPages ? nearest(start + lane_index() % kTileRows) : start) / kSlots];
  }
  WS_DEVICE Place place(uint32 page, int start) const { return {ws::min(page, last_page), start}; }

  template <class Tile>
  WS_DEVICE void load(Tile& tile, Place place) const {
    const Strides& strides = Tile::kKeys ? key_strides : value_strides;
    tile.gather([&](int step) {
      const uint32 page = kTilesCrossPages ? shuffle(place.page, Tile::row(step)) : place.page;
      const uint32 slot = nearest(place.start + Tile::row(step)) % kSlots;
      return (Tile::kKeys ? keys : values) + page * strides.outer + slot * strides.slot + Tile::column(0);
    });
  }

  template <class Tile>
  WS_DEVICE void mend(Tile&, int, int) const {}
};

}  // namespace ws
