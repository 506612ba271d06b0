// The producer warpgroup of `hopper_attention`, which loads Q, K and V for the consumers.
//
// A KV tile in which every key is valid comes by TMA. One at the edge of a sequence, or on small pages, comes by
// `cp_async`, which can leave out single rows. FP8 that wgmma cannot read as it lies goes through a staging tile: it is
// widened for 16-bit queries, and for FP8 queries the values are transposed.
#pragma once

#include "hopper.cuh"
#include "smem_tile.cuh"

namespace ws {

constexpr int kBoxRows = BOX_ROWS;  // 0 if TMA cannot copy these keys and values

constexpr int kStages = 2;
constexpr int kProducerWarps = kWarpgroup / kWarp;
constexpr int kProducerBarrier = 1;
constexpr int kColumns = ceil_div(kBlockDimV, 64) * 64;
constexpr bool kFp8Mma = kSame<Query, e4m3>;
constexpr bool kStagedValues = kSame<KvElement, e4m3>, kStagedKeys = !kSame<KvElement, Query>;

WS_DEVICE void arrive_as_warp(Barrier& barrier) {
  sync_warp();
  if (lane_index() == 0) barrier.arrive();
}

// The barriers of a pipeline with `kCount` stages. Both sides count the items that have gone through it, which gives
// the stage and the phase.
template <int kCount>
struct Pipeline {
  Barrier full_barriers[kCount], empty_barriers[kCount];

  WS_DEVICE void init() {
    for (Barrier& barrier : full_barriers) barrier.start(kProducerWarps);
    for (Barrier& barrier : empty_barriers) barrier.start(kWarps);
  }
  WS_DEVICE Barrier& full(uint32 item) { return full_barriers[item % kCount]; }
  WS_DEVICE void producer_acquire(uint32 item) { empty_barriers[item % kCount].wait(item / kCount - 1); }
  WS_DEVICE void consumer_wait(uint32 item) { full(item).wait(item / kCount); }
  WS_DEVICE void consumer_release(uint32 item) { arrive_as_warp(empty_barriers[item % kCount]); }
};

template <bool kNeeded, int kWidth>
struct Staging {};
template <int kWidth>
struct Staging<true, kWidth> {
  SmemTile<KvElement, kBlockN, kWidth> tiles[kStages];
};

struct SharedStorage {
  Queries queries;
  SmemTile<Query, kBlockN, kHeadDim> keys[kStages];
  SmemTile<Query, kFp8Mma ? kColumns : kBlockN, kFp8Mma ? kBlockN : kBlockDimV> values[kStages];
  Staging<kStagedValues, kBlockDimV> staged_values;
  Staging<kStagedKeys, kHeadDim> staged_keys;  // after the values, since an empty one upsets the alignment

  Pipeline<1> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline, k_staging_pipeline, v_staging_pipeline;
  WorkTile works[2];    // each is published with its queries, and is read until the next but one
  int next_indices[2];  // of the next work tiles, passed from one producer thread to the rest

  WS_DEVICE void init() {
    q_pipeline.init();
    k_pipeline.init();
    v_pipeline.init();
    if (kStagedKeys) k_staging_pipeline.init();
    if (kStagedValues) v_staging_pipeline.init();
  }
};

// Transposes an FP8 tile of values, since FP8 wgmma takes only K-major operands. A transposing `ldmatrix` moves pairs
// of bytes, so a lane gets two columns of two keys, and sorts those of two loads into a word for each column. That
// leaves the keys in the order of `RowAccumulator::round`, and the even columns of each 16 before the odd ones.
template <class Staged, class Transposed>
WS_DEVICE void transpose(Staged& from, Transposed& to) {
  static_assert(Staged::kRows == kWarpgroup);
  constexpr uint32 kEvens = 0x6420, kOdds = 0x7531;
  constexpr int kAtOnce = 4;  // loads in flight, which are slow while wgmma reads shared memory
#pragma unroll 1
  for (int first = 0; first < kColumns / 16; first += kAtOnce) {
    uint32 pairs[kAtOnce][4];
#pragma unroll
    for (int chunk = 0; chunk < kAtOnce; ++chunk)
      ldmatrix<true>(pairs[chunk], from.chunk(0, first + chunk, threadIdx.x));
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int chunk = i / 4, half = i / 2 % 2, odd = i % 2;
      uint128* sixteen_keys = to.chunk(16 * (first + chunk) + 8 * odd, 0, lane_index() / 4, 2 * warp_index() + half);
      sixteen_keys->word[lane_index() % 4] =
          permute_bytes(pairs[chunk][2 * half], pairs[chunk][2 * half + 1], odd ? kOdds : kEvens);
    }
  }
}

// Loads the keys or the values of one work tile, whose first KV tile is item `first_item` of their pipelines.
template <class Tile, bool kStaged, int kWidth>
struct KvLoader {
  const TileCopier<kWarpgroup, 1>& copier;
  const View<const KvElement>& view;
  const TensorMap& map;
  Tile (&tiles)[kStages];
  Staging<kStaged, kWidth>& staging;
  Pipeline<kStages>&pipeline, &staging_pipeline;
  uint32 first_item;
  int first_column = 0;

  WS_DEVICE void prefetch_staging(int tile) const {
    if constexpr (kStaged) {
      const uint32 item = first_item + tile;
      if (tile < copier.work.tiles) fetch(tile, staging.tiles[item % kStages], staging_pipeline.full(item));
    }
  }

  WS_DEVICE void load(int tile) const {
    const uint32 item = first_item + tile;
    prefetch_staging(tile + 1);
    pipeline.producer_acquire(item);
    if constexpr (kStaged) {
      staging_pipeline.consumer_wait(item);
      if constexpr (kFp8Mma) {
        transpose(staging.tiles[item % kStages], tiles[item % kStages]);
      } else {
        copier.widen(staging.tiles[item % kStages], tiles[item % kStages]);
      }
      fence_proxy_async();
      arrive_as_warp(pipeline.full(item));
      named_barrier_sync(kProducerBarrier, kWarpgroup);  // before its stage is used again
    } else {
      fetch(tile, tiles[item % kStages], pipeline.full(item));
    }
  }

 private:
  template <class Target>
  WS_DEVICE void fetch(int tile, Target& smem, Barrier& full) const {
    const WorkTile& work = copier.work;
    if (!kBoxRows || !work.valid.contains_tile(work.tile_key(tile))) {
      copier.load_kv(smem, view, work.tile_key(tile), first_column);
      full.expect_cp_async();
    } else if (lane_index() == 0) {
#pragma unroll 1
      for (int row = warp_index() * kBoxRows; row < kBlockN; row += kProducerWarps * kBoxRows) {
        const WorkTile::Slot slot = work.slot(copier.params, work.tile_key(tile) + row);
        const int batch = view.batch_stride ? slot.batch : 0;
        full.expect(Target::kAtoms * kBoxRows * kLineBytes);
#pragma unroll
        for (int atom = 0; atom < Target::kAtoms; ++atom) {
          const int column = first_column + atom * kLineChunks * Target::kVec;
          tma_load(smem.chunk(row, atom * kLineChunks), map, {batch, work.kv_head, slot.row, column}, full);
        }
      }
    }
    arrive_as_warp(full);
  }
};

// The producer's loop, with a dynamic tile scheduler. Each block starts on the work tile of its own index, and
// `tile_counter` hands out the rest; it is null if there are no more. A work tile with no rows tells the consumers to
// stop.
WS_DEVICE void produce(const AttentionParams& params, const TensorMap& key_map, const TensorMap& value_map,
                       uint32* tile_counter, SharedStorage& shared) {
  uint32 works = 0, items = 0;
  const auto publish = [&](const WorkTile& work) {
    shared.q_pipeline.producer_acquire(works);
    if (threadIdx.x == 0) shared.works[works % 2] = work;
  };
  for (int index = blockIdx.x, turn = 0; index < params.work_tiles(); turn ^= 1) {
    if (const WorkTile work = WorkTile::at(params, index); work.rows > 0) {
      const TileCopier<kWarpgroup, 1> copier{params, work};
      const KvLoader keys{
          copier, params.k, key_map, shared.keys, shared.staged_keys, shared.k_pipeline, shared.k_staging_pipeline,
          items};
      const KvLoader values{copier,
                            params.v,
                            value_map,
                            shared.values,
                            shared.staged_values,
                            shared.v_pipeline,
                            shared.v_staging_pipeline,
                            items,
                            work.first_column()};
      keys.prefetch_staging(0);
      values.prefetch_staging(0);
      if (work.tiles) keys.load(0);

      publish(work);
      copier.load_queries(shared.queries);
      shared.q_pipeline.full(works).expect_cp_async();
      arrive_as_warp(shared.q_pipeline.full(works++));

      for (int tile = 0; tile < work.tiles; ++tile) {  // in the order in which the consumers need them
        if (tile + 1 < work.tiles) keys.load(tile + 1);
        values.load(tile);
      }
      items += work.tiles;
    }
    if (!tile_counter) break;
    if (threadIdx.x == 0) shared.next_indices[turn] = gridDim.x + atomic_add(tile_counter, 1u);
    named_barrier_sync(kProducerBarrier, kWarpgroup);
    index = shared.next_indices[turn];
  }
  publish({});
  arrive_as_warp(shared.q_pipeline.full(works));
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace ws
