// The policy of decode attention for an `AttentionParams`: the queries are ready, and the cache has any strides, with
// pages of any size or none.
#pragma once

#include "decode.cuh"
#if SMEM_STAGES
#include "smem_kv_pipeline.cuh"
#endif

namespace ws {

using Query = QUERY;  // Element or FP8

// Of [sequences or pages, heads, slots, head_dim].
struct Strides {
  int64 outer, head, slot;
};

// One KV head of one sequence, as `KvPipeline` reads it. A row that is not visible is loaded as the nearest one that
// is, so nothing else is read, and no tile needs patching.
struct StridedKv {
  static constexpr bool kPaged = kPageSize > 0;
  static constexpr bool kTilesCrossPages = kPageSize % kTileKeys != 0;  // then lane r looks up the page of row r
  static constexpr uint32 kSlots = kPaged ? kPageSize : 1u << 31;

  struct Place {
    uint32 page;
    int start;
  };

  const KvElement *keys, *values;  // its rows in page 0, or in this sequence if there are no pages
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
    return pages[(kTilesCrossPages ? nearest(start + lane_index() % kTileKeys) : start) / kSlots];
  }
  WS_DEVICE Place place(uint32 page, int start) const { return {ws::min(page, last_page), start}; }

  template <class Tile>
  WS_DEVICE void load(Tile& tile, Place place) const {
    const Strides& strides = Tile::kIsKeys ? key_strides : value_strides;
    tile.gather([&](int step) {
      const uint32 page = kTilesCrossPages ? shuffle(place.page, Tile::row(step)) : place.page;
      const uint32 slot = nearest(place.start + Tile::row(step)) % kSlots;
      return (Tile::kIsKeys ? keys : values) + page * strides.outer + slot * strides.slot + Tile::column(0);
    });
  }

  template <class Tile>
  WS_DEVICE void patch_tail(Tile&, int, int) const {}
};

struct StridedInputs {
  // `kv_starts`, `kv_lengths` and `lse` may be null.
  struct Params {
    const Query* queries;
    const int *kv_starts, *kv_lengths;
    int64 pages;
    Strides query_strides, key_strides, value_strides;
    float* lse;
  };
  static constexpr int kStagedRows = kBlockHeads;
  static constexpr bool kScaled = !kLatent;

  const DecodeParams& common;
  const Params& params;
  float softmax_scale;

  WS_DEVICE KeyRange visible_keys(int context, int window) const {
    pdl_wait_and_launch();
    const int stop = params.kv_lengths ? ws::min(ws::max(params.kv_lengths[block::sequence()], 0), context) : context;
    const int start = ws::max(ws::max(params.kv_starts ? params.kv_starts[block::sequence()] : 0, stop - window), 0);
    return {start < stop ? start : 0, start < stop ? stop - 1 : -1, false};
  }

  WS_DEVICE int64 table_row() const { return block::sequence(); }
  WS_DEVICE void leave(Element*) const {}

  struct Tables {};
  WS_DEVICE Tables load_tables(const int*, KeyRange) const { return {}; }

  WS_DEVICE auto start_pipeline(const int* pages, KeyRange range, StagedRow*, int index, int stride) const {
    const auto origin = [](const Strides& strides) {
      return StridedKv::origin(strides, block::sequence(), block::kv_head());
    };
    const StridedKv kv{common.keys + origin(params.key_strides),
                       common.values + origin(params.value_strides),
                       params.key_strides,
                       params.value_strides,
                       pages,
                       uint32(params.pages - 1),
                       range.first,
                       range.last};
#if SMEM_STAGES
    return SmemKvPipeline<StridedKv, Keys, Values, SMEM_STAGES>(kv, index, stride);
#else
    return KvPipeline<StridedKv, Keys, Values, kDepth, kLatent>(kv, index, stride);
#endif
  }

  WS_DEVICE void stage_queries(Tables&, const auto&, KeyRange, KvScales, StagedRow* staged) const {
    constexpr uint32 kRowVecs = kHeadDim / kVec, kVecs = ceil_div(kBlockHeads * kRowVecs, kThreads);
    const auto row = [](int i) { return (i * kThreads + threadIdx.x) / kRowVecs; };
    const auto column = [](int i) { return (i * kThreads + threadIdx.x) % kRowVecs * kVec; };
    const Query* queries = params.queries + block::sequence() * params.query_strides.outer;
    KvVec<Query> vecs[kVecs];
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      vecs[i] = KvVec<Query>::load(queries + block::head(row(i)) * params.query_strides.head + column(i));
    }
    sync_warp();  // or ptxas moves each load down to its use, for a round trip each
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      if (row(i) >= kBlockHeads) break;
      uint32* words = reinterpret_cast<uint32*>(reinterpret_cast<Element*>(staged) + row(i) * Softmax::kQueryStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[Softmax::query_place(column(i) + 2 * j) / 2] = vecs[i].pair<Element>(j);
    }
    sync_block();
  }

  WS_DEVICE void gate(PartialVec&, int) const {}
  WS_DEVICE void store(const PartialVec& part, int index, Element* address) const {
    store_finished(part, index, address, params.lse);
  }
};

}  // namespace ws
