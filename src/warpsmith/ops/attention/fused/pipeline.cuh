// How Hopper's first warpgroup, which only copies, keeps the others in queries, keys and values.
//
// A tile that is wholly present comes by TMA. One at the edge of a sequence, or on small pages, comes by `cp_async`,
// which can leave out single rows. FP8 that the products cannot read as it lies is staged, and then rewritten: widened
// for 16-bit queries, or else, if it is values, transposed.
#pragma once

#include "hopper.cuh"
#include "slab.cuh"

namespace ws {

constexpr int kBoxLines = BOX_LINES;  // 0 if TMA cannot copy these keys and values

constexpr int kStages = 2;
constexpr int kCopyWarps = kWarpgroup / kWarp;
constexpr int kCopyBarrier = 1;
constexpr int kColumns = ceil_div(kValueWidth, 64) * 64;
constexpr bool kFp8Products = kSame<Query, e4m3>;
constexpr bool kStagedValues = kSame<Cache, e4m3>, kStagedKeys = !kSame<Cache, Query>;

WS_DEVICE void arrive_as_warp(Barrier& barrier) {
  sync_warp();
  if (lane_index() == 0) barrier.arrive();
}

// The barriers of `kSlots` buffers that are used in turn. Both sides count the items that have gone through.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], emptied[kSlots];

  WS_DEVICE void start() {
    for (Barrier& barrier : filled) barrier.start(kCopyWarps);
    for (Barrier& barrier : emptied) barrier.start(kWarps);
  }
  WS_DEVICE Barrier& full(uint32 item) { return filled[item % kSlots]; }
  WS_DEVICE void wait_for_room(uint32 item) { emptied[item % kSlots].wait(item / kSlots - 1); }
  WS_DEVICE void wait_for(uint32 item) { full(item).wait(item / kSlots); }
  WS_DEVICE void release(uint32 item) { arrive_as_warp(emptied[item % kSlots]); }
};

template <bool kNeeded, int kWidth>
struct Staging {};
template <int kWidth>
struct Staging<true, kWidth> {
  Slab<Cache, kKeys, kWidth> slabs[kStages];
};

struct Shared {
  Queries queries;
  Slab<Query, kKeys, kKeyWidth> keys[kStages];
  Slab<Query, kFp8Products ? kColumns : kKeys, kFp8Products ? kKeys : kValueWidth> values[kStages];
  Staging<kStagedValues, kValueWidth> staged_values;
  Staging<kStagedKeys, kKeyWidth> staged_keys;  // after the values, since an empty one upsets the alignment

  Ring<1> query_ring;
  Ring<kStages> key_ring, value_ring, staged_key_ring, staged_value_ring;
  Work works[2];   // each comes with its queries, and is read until the next but one
  int numbers[2];  // of the next works, on their way from one thread to all that copy

  WS_DEVICE void start() {
    query_ring.start();
    key_ring.start();
    value_ring.start();
    if (kStagedKeys) staged_key_ring.start();
    if (kStagedValues) staged_value_ring.start();
  }
};

// FP8 products want a column of the values along a line. A transposing load moves pairs of bytes, so a lane gets two
// columns of two keys, and sorts those of two loads into a word for each column. That leaves the keys in the order of
// `Band::round`, and the even columns of each 16 before the odd ones.
template <class Staged, class Transposed>
WS_DEVICE void transpose(Staged& from, Transposed& to) {
  static_assert(Staged::kLines == kWarpgroup);
  constexpr uint32 kEvens = 0x6420, kOdds = 0x7531;
  constexpr int kAtOnce = 4;  // loads in flight, which are slow while products read the same memory
#pragma unroll 1
  for (int first = 0; first < kColumns / 16; first += kAtOnce) {
    uint32 pairs[kAtOnce][4];
#pragma unroll
    for (int piece = 0; piece < kAtOnce; ++piece)
      ldmatrix<true>(pairs[piece], from.piece(0, first + piece, threadIdx.x));
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int piece = i / 4, half = i / 2 % 2, odd = i % 2;
      uint128* sixteen_keys = to.piece(16 * (first + piece) + 8 * odd, 0, lane_index() / 4, 2 * warp_index() + half);
      sixteen_keys->word[lane_index() % 4] =
          permute_bytes(pairs[piece][2 * half], pairs[piece][2 * half + 1], odd ? kOdds : kEvens);
    }
  }
}

// The keys or the values of one work, whose first tile is item `first_item` of their rings.
template <class Tile, bool kStaged, int kWidth>
struct Feed {
  const Copier<kWarpgroup, 1>& copies;
  const View<const Cache>& view;
  const TensorMap& map;
  Tile (&tiles)[kStages];
  Staging<kStaged, kWidth>& staging;
  Ring<kStages>&ring, &staged_ring;
  uint32 first_item;
  int first_column = 0;

  WS_DEVICE void stage(int tile) const {
    if constexpr (kStaged) {
      const uint32 item = first_item + tile;
      if (tile < copies.work.tiles) fetch(tile, staging.slabs[item % kStages], staged_ring.full(item));
    }
  }

  WS_DEVICE void deliver(int tile) const {
    const uint32 item = first_item + tile;
    stage(tile + 1);
    ring.wait_for_room(item);
    if constexpr (kStaged) {
      staged_ring.wait_for(item);
      if constexpr (kFp8Products) {
        transpose(staging.slabs[item % kStages], tiles[item % kStages]);
      } else {
        copies.widen(staging.slabs[item % kStages], tiles[item % kStages]);
      }
      fence_proxy_async();
      arrive_as_warp(ring.full(item));
      named_barrier_sync(kCopyBarrier, kWarpgroup);  // before its stage is used again
    } else {
      fetch(tile, tiles[item % kStages], ring.full(item));
    }
  }

 private:
  template <class Target>
  WS_DEVICE void fetch(int tile, Target& slab, Barrier& full) const {
    const Work& work = copies.work;
    if (!kBoxLines || !work.present.holds_tile(work.tile_key(tile))) {
      copies.start_tile(slab, view, work.tile_key(tile), first_column);
      full.expect_cp_async();
    } else if (lane_index() == 0) {
#pragma unroll 1
      for (int line = warp_index() * kBoxLines; line < kKeys; line += kCopyWarps * kBoxLines) {
        const Work::Place place = work.place(copies.call, work.tile_key(tile) + line);
        const int batch = view.batch_stride ? place.batch : 0;
        full.expect(Target::kPanels * kBoxLines * kLineBytes);
#pragma unroll
        for (int panel = 0; panel < Target::kPanels; ++panel) {
          const int column = first_column + panel * kLinePieces * Target::kPieceValues;
          tma_load(slab.piece(line, panel * kLinePieces), map, {batch, work.cache_head, place.row, column}, full);
        }
      }
    }
    arrive_as_warp(full);
  }
};

// Takes works until there are none left, and then sends one with no rows. After the grid's own first works, `taken`
// counts the rest; it is null if there are no more.
WS_DEVICE void feed_works(const Call& call, const TensorMap& key_map, const TensorMap& value_map, uint32* taken,
                          Shared& shared) {
  uint32 works = 0, items = 0;
  const auto announce = [&](const Work& work) {
    shared.query_ring.wait_for_room(works);
    if (threadIdx.x == 0) shared.works[works % 2] = work;
  };
  for (int number = blockIdx.x, turn = 0; number < call.works(); turn ^= 1) {
    if (const Work work = Work::numbered(call, number); work.rows > 0) {
      const Copier<kWarpgroup, 1> copies{call, work};
      const Feed keys{copies, call.k, key_map, shared.keys, shared.staged_keys, shared.key_ring, shared.staged_key_ring,
                      items};
      const Feed values{copies,
                        call.v,
                        value_map,
                        shared.values,
                        shared.staged_values,
                        shared.value_ring,
                        shared.staged_value_ring,
                        items,
                        work.first_column()};
      keys.stage(0);
      values.stage(0);
      if (work.tiles) keys.deliver(0);

      announce(work);
      copies.start_queries(shared.queries);
      shared.query_ring.full(works).expect_cp_async();
      arrive_as_warp(shared.query_ring.full(works++));

      for (int tile = 0; tile < work.tiles; ++tile) {  // in the order in which the products want them
        if (tile + 1 < work.tiles) keys.deliver(tile + 1);
        values.deliver(tile);
      }
      items += work.tiles;
    }
    if (!taken) break;
    if (threadIdx.x == 0) shared.numbers[turn] = gridDim.x + atomic_add(taken, 1u);
    named_barrier_sync(kCopyBarrier, kWarpgroup);
    number = shared.numbers[turn];
  }
  announce({});
  arrive_as_warp(shared.query_ring.full(works));
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace ws
