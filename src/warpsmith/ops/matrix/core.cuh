// The matrix core: `run(job)` computes the tiles of a product a b^T, in a grid that stays resident and takes them in
// turn. The ring of stages runs on from one tile into the next, so loads overlap each epilogue. A job has
//
//   tiles(), tile(index)            how many there are, and each `Tile`
//   drawn()                         if kOnDemand, a counter at zero, from which blocks may draw their tiles
//   a(tile, slice), b(tile, slice)  parcels from `along` or `across`, as kAcrossA and kAcrossB say
//   load(row, strip)                what the epilogue needs from memory for a `Strip`, ahead of any store
//   epilogue(tile, row)             a function that finishes a strip of that row, given what was loaded. If kPaired,
//                                   the tile's halves are the same columns of two results, and it takes a strip of
//                                   each.
//
// A row is -1 for lanes that are past the tile's last, which still take part in shuffles.
#pragma once

#include "ops/matrix/sources.cuh"
#include "ops/matrix/strip.cuh"

namespace ws::core {

struct PlainJob {
  static constexpr bool kAcrossA = false, kAcrossB = false, kPaired = false, kOnDemand = false;

  struct Nothing {};
  WS_DEVICE Nothing load(int, const Strip&) const { return {}; }
};

// The order of a block's tiles. `prepare` comes a slice before `after`.
struct InTurn {
  WS_DEVICE void prepare(int) {}
  WS_DEVICE int after(int index) { return index + gridDim.x; }
};

// This block's slices, in order, each fetched when the one before it is taken.
template <class Job, class Order = InTurn>
class Feed {
  const Job& job_;
  Order order_;
  const int tiles_;
  int index_ = blockIdx.x, slice_ = 0;
  Tile tile_;

 public:
  using Parcel = Both<decltype(job_.a(tile_, 0)), decltype(job_.b(tile_, 0))>;
  static_assert(Parcel::kPieces * sizeof(uint128) == sizeof(Stage));

  WS_DEVICE explicit Feed(const Job& job, Order order = {}) : job_(job), order_(order), tiles_(job.tiles()) { fetch(); }
  WS_DEVICE bool more() const { return index_ < tiles_; }

  // Of the slice that comes next.
  WS_DEVICE const Tile& tile() const { return tile_; }
  WS_DEVICE bool starts_tile() const { return slice_ == 0; }

  WS_DEVICE Parcel take() {
    const Parcel taken = next_;
    if (++slice_ == tile_.slices) slice_ = 0, index_ = order_.after(index_);
    fetch();
    return taken;
  }

 private:
  Parcel next_;

  WS_DEVICE void fetch() {
    if (!more()) return;
    if (slice_ == 0) tile_ = job_.tile(index_);
    if (slice_ + 1 == tile_.slices) order_.prepare(tiles_);
    next_ = {job_.a(tile_, slice_), job_.b(tile_, slice_)};
  }
};

struct Ring {
  int stage = 0, phase = 0;

  WS_DEVICE void advance() {
    if (++stage == kStages) stage = 0, ++phase;
  }
};

}  // namespace ws::core

#if HOPPER
#include "ops/matrix/warpgroup_core.cuh"
#else
#include "ops/matrix/warp_core.cuh"
#endif
