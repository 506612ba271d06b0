// The policy of the engine's decode step, which fuses `rope_and_append` into decode attention. The queries, the new key
// and the new value come from the QKV projection, through the norms and RoPE.
//
// Only the projection comes from the previous kernel, so the first KV tiles are loaded before the PDL wait.
//
// A draft is a row with blocks of its own, which do the same arithmetic as if it came alone in a later step. The rows
// before it are not in the cache yet, so it makes their keys and values again. The rows of a sequence are neighbours in
// the grid and read each KV tile at about the same time, so all but one should find it in L2.
#pragma once

#include "decode.cuh"
#include "ops/attention/rope.cuh"

namespace ws {

static_assert(kPageSize % kTileKeys == 0);

constexpr int kMaxDrafts = MAX_DRAFTS;  // 0 in the kernel for one row a sequence

// The staged rows are the block's queries, its new key and value, and those of each earlier row, the latest first.
constexpr int kKeyRow = kBlockHeads, kValueRow = kBlockHeads + 1;
WS_DEVICE KvElement* as_kv(StagedRow& row) { return reinterpret_cast<KvElement*>(row); }

// One KV head of one sequence in the engine's cache, as `KvPipeline` reads it. Tiles are loaded whole and patched
// afterwards. The keys and values of this step come from shared memory, as the cache may not hold them yet.
struct PagedKv {
  const KvElement *keys, *values;  // its rows in page 0
  const int* pages;
  int64 page_stride;
  int first, last;
  int earlier_rows;
  StagedRow* staged;

  WS_DEVICE int page_at(int start) const { return start <= last ? pages[uint32(start) / kPageSize] : 0; }
  WS_DEVICE int64 place(int page, uint32 start) const { return page * page_stride + start % kPageSize * kHeadDim; }

  template <class Tile>
  WS_DEVICE void load(Tile& tile, int64 place) const {
    tile.load((Tile::kIsKeys ? keys : values) + place);
  }

  WS_DEVICE void prefetch_l2(int64 place) const {
    constexpr uint32 kBytes = kTileKeys * kHeadDim * sizeof(KvElement);
    prefetch(keys + place, kBytes);
    prefetch(values + place, kBytes);
  }

  template <class Tile>
  WS_DEVICE void patch_tail(Tile& tile, int first_row, int last_row) const {
    const auto source = [&](int age) { return as_kv(staged[(Tile::kIsKeys ? kKeyRow : kValueRow) + 2 * age]); };
    const bool has_new_rows = last_row - earlier_rows < kTileKeys;
    if constexpr (Tile::kIsKeys) {
      if (has_new_rows) tile.replace(last_row, earlier_rows, source);
    } else if (first_row > 0 || has_new_rows) {
      tile.clear_outside(first_row, last_row);
      tile.replace(last_row, earlier_rows, source);
    }
  }
};

// The prologue makes the block's queries, its new key and its new value all at once.
WS_DEVICE constexpr int lanes_per_row() {
  int lanes = kWarp;
  while (lanes * (kValueRow + 1) > kThreads) lanes /= 2;
  return lanes;
}

struct FusedRope {
  struct Params {
    const Element* qkv;
    const int* positions;  // one outside the context marks a padding row
    PrologueTables tables;
    int64 width;  // the rows of a sequence
    int64 first_key;
  };
  static constexpr int kStagedRows = kValueRow + 1 + 2 * kMaxDrafts;
  static constexpr bool kScaled = !kSame<KvElement, Element>;
  static constexpr float softmax_scale = SCALE;

  const DecodeParams& common;
  const Params& params;

  WS_DEVICE KeyRange visible_keys(int context, int window) const {
    const int last = params.positions[block::sequence()];
    return {ws::max<int>(last - (window - 1), params.first_key), last, last < 0 || last >= context};
  }

  WS_DEVICE int64 table_row() const { return kMaxDrafts ? blockIdx.y / uint32(params.width) : blockIdx.y; }

  // The first split of a padding row stores zeros.
  WS_DEVICE void leave(Element* output) const {
    pdl_wait_and_launch();
    report_splits(common, 1);
    if (blockIdx.z == 0) for_each_vec([&](int, int at) { store_output({{0.0f, 1.0f}, {}}, output + at); });
  }

  struct Tables {
    int last_page;
    Prologue<lanes_per_row()> prologue;
  };
  WS_DEVICE Tables load_tables(const int* pages, KeyRange range) const {
    const int head =
        row() < kKeyRow ? block::head(row()) : (row() == kKeyRow ? kFirstKey : kFirstValue) + block::kv_head();
    return {pages[range.last / kPageSize], {params.tables, head, range.last}};
  }

  WS_DEVICE auto start_pipeline(const int* pages, KeyRange range, StagedRow* staged, int index, int stride) const {
    const int64 in_page = cache_offset(0, block::kv_head(), 0);
    const PagedKv kv{common.keys + in_page,
                     common.values + in_page,
                     pages,
                     cache_offset(1, 0, 0),
                     range.first,
                     range.last,
                     earlier_rows(),
                     staged};
    return KvPipeline<PagedKv, Keys, Values, kDepth, kLatent>(kv, index, stride);
  }

  // It stages the new key and value too, and one block of each KV head appends them to the cache.
  WS_DEVICE void stage_queries(Tables& tables, const auto& pipeline, KeyRange range, KvScales scales,
                               StagedRow* staged) const {
    constexpr int kPrefetchedTiles = 2;  // for each warp, which is enough to cover a short context
    if (kWarpsPerRow == 1 || warp_index() == 0) pipeline.prefetch_l2(kPrefetchedTiles);
    pdl_wait_and_launch();
    auto& prologue = tables.prologue;
    prologue.run(projection());
    const bool is_kv = row() == kKeyRow || row() == kValueRow;
    const float scale = row() == kKeyRow ? scales.key : scales.value;
    if (row() < kKeyRow) {
      prologue.store(reinterpret_cast<Element*>(staged[row()]), 1.0f,
                     [](int column) { return Softmax::query_place(column); });
    }
    if (is_kv) prologue.store(as_kv(staged[row()]), scale);
    stage_earlier_rows(range, scales, staged);
    sync_block();
    if (blockIdx.z == 0 && block::earlier_heads() == 0 && is_kv) {
      KvElement* cache = row() == kKeyRow ? common.keys : common.values;
      prologue.store(cache + cache_offset(tables.last_page, block::kv_head(), range.last), scale);
    }
  }

  WS_DEVICE void gate(PartialVec& part, int index) const {
    if constexpr (kGated) {
      const int head = projected(block::head(BlockPartial::head(index))) + 1;
      const Element* gates = projection() + head * kHeadDim + BlockPartial::column(index);
      scale_output(part, [&](int i) { return sigmoid(to_float(gates[i])); });
    }
  }

  WS_DEVICE void store(const PartialVec& part, int, Element* address) const { store_output(part, address); }

 private:
  WS_DEVICE static int row() { return threadIdx.x / lanes_per_row(); }
  WS_DEVICE int earlier_rows() const { return kMaxDrafts ? blockIdx.y % uint32(params.width) : 0; }
  WS_DEVICE const Element* projection() const { return params.qkv + block::sequence() * kProjectedHeads * kHeadDim; }

  WS_DEVICE void stage_earlier_rows(KeyRange range, KvScales scales, StagedRow* staged) const {
    const bool is_value = row() % 2;
    const int head = (is_value ? kFirstValue : kFirstKey) + block::kv_head();
    for (int first = 1; first <= earlier_rows(); first += kThreads / lanes_per_row() / 2) {
      const int wanted = first + row() / 2, age = ws::min(wanted, earlier_rows());
      Prologue<lanes_per_row()> prologue(params.tables, head, range.last - age);
      prologue.run(projection() - age * kProjectedHeads * kHeadDim);
      if (age == wanted)
        prologue.store(as_kv(staged[kKeyRow + 2 * age + is_value]), is_value ? scales.value : scales.key);
    }
  }
};

}  // namespace ws
