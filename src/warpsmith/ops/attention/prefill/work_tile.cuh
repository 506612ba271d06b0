// The parameters of a prefill kernel, and the work tile that a block computes at one time.
//
// Query heads are packed as in FlashAttention-3's PackGQA: the rows of one sequence and KV head are its queries, each
// with every head of its GQA group. A block therefore reads a key once for the whole group, and a short chunk of a
// prompt still fills the MMAs.
#pragma once

#include "e4m3.cuh"
#include "ops/attention/scales.cuh"

namespace ws {

using Query = QUERY;
using KvElement = KV_ELEMENT;  // the same as Query, or e4m3
using Output = OUTPUT;
constexpr int kHeadDim = HEAD_DIM, kHeadDimV = HEAD_DIM_V;
// A warp has the registers for 256 columns of output. Wider values are split between two work tiles, which both compute
// all of the scores. The second takes the last 256 columns. Any that they share get the same bits twice.
constexpr int kBlockDimV = ws::min(kHeadDimV, 256), kValueSplits = ceil_div(kHeadDimV, kBlockDimV);
constexpr int kGroup = GROUP;
constexpr int kPageSize = PAGE_SIZE;  // 0 without a page table
constexpr int kWarps = WARPS;         // consumer warps, which issue the MMAs
constexpr int kMTiles = M_TILES;      // tiles of 16 rows for each warp
constexpr int kBlockN = BLOCK_N;      // keys in a KV tile

constexpr int kMmaM = 16;
constexpr int kBlockM = kWarps * kMTiles * kMmaM;

template <class Value>
struct View {
  Value* data;
  int64 batch_stride, head_stride, row_stride;

  WS_DEVICE Value* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// The device's copy of `AttentionParams` in params.py. Whatever is optional there may be null here.
struct AttentionParams {
  View<const Query> q;
  View<const KvElement> k, v;
  View<Output> output;
  View<float> lse;
  const float* sinks;
  const int *kv_starts, *kv_lengths, *page_table, *cu_seqlens_q;
  Scales q_scale, k_scale, v_scale;
  int64 sequences, queries, kv_heads, capacity, pages;
  int64 window, window_right;  // a query sees `window` keys up to itself, and `window_right` after it
  // The work tiles are `row_tiles` for each of `batch_heads`, which are the KV heads of every batch entry of q. They
  // are scheduled in groups of `l2_group` heads, whose keys and values fit in L2 together.
  int64 batch_heads, l2_group, row_tiles;

  WS_DEVICE int work_tiles() const { return batch_heads * row_tiles * kValueSplits; }
};

WS_DEVICE int clamped(int value, int low, int high) { return ws::min(ws::max(value, low), high); }

// The keys from `start` to `stop - 1`.
struct Range {
  int start, stop;

  WS_DEVICE bool contains(int key) const { return start <= key && key < stop; }
  WS_DEVICE bool contains_tile(int first_key) const { return start <= first_key && first_key + kBlockN <= stop; }
};

// Which split of the values a work tile has. With only one it takes no room, as a producer has no register to spare.
template <bool kSplit>
struct ValueSplit {
  int value_split;
  WS_DEVICE int first_column() const { return value_split * (kHeadDimV - kBlockDimV); }
  WS_DEVICE static ValueSplit of(int index) { return {index % kValueSplits}; }
};
template <>
struct ValueSplit<false> {
  WS_DEVICE int first_column() const { return 0; }
  WS_DEVICE static ValueSplit of(int) { return {}; }
};

// Up to kBlockM rows of one sequence and KV head, and the KV tiles that they see.
struct WorkTile : ValueSplit<(kValueSplits > 1)> {
  int batch, sequence, kv_head;  // the batch is 0 if q is packed
  int first_token;               // of the sequence, in q
  int first_row, rows;           // there is nothing to do unless `rows` is positive
  int origin;                    // the slot at which the sequence's first query stands
  Range valid;                   // the keys that some query of the sequence sees; other slots may hold anything
  Range unmasked;                // the keys that every row sees, so that their tiles need no mask
  int first_key, tiles;

  // The work tile with this index. Within an L2 group the last rows come first, since under a causal mask they take
  // longest. Counting down also leaves a whole group for the end, whose short tiles even out the blocks.
  WS_DEVICE static WorkTile at(const AttentionParams& params, int index) {
    // The splits of the values have adjacent indices, so that they read the same keys at the same time.
    const auto split = ValueSplit::of(index);
    index = (params.work_tiles() - 1 - index) / kValueSplits;
    const int l2_group = params.l2_group, row_tiles = params.row_tiles, kv_heads = params.kv_heads;
    const int first_head = index / (l2_group * row_tiles) * l2_group, rest = index - first_head * row_tiles;
    const int heads = ws::min<int>(l2_group, params.batch_heads - first_head), batch_head = first_head + rest % heads;

    WorkTile work{split, batch_head / kv_heads, batch_head / kv_heads, batch_head % kv_heads};
    int row_tile = rest / heads, queries = params.queries;
    if (params.cu_seqlens_q) work.find_packed_sequence(params, row_tile, queries);
    work.first_row = row_tile * kBlockM;
    work.rows = ws::min(queries * kGroup - work.first_row, kBlockM);
    if (work.rows > 0 && 0 <= work.sequence && work.sequence < params.sequences) work.find_keys(params, queries);
    return work;
  }

  WS_DEVICE int query(int row) const { return uint32(first_row + row) / kGroup; }
  WS_DEVICE int head(int row) const { return kv_head * kGroup + uint32(first_row + row) % kGroup; }
  WS_DEVICE int tile_key(int tile) const { return first_key + tile * kBlockN; }

  template <class Value>
  WS_DEVICE Value* row_in(const View<Value>& view, int row) const {
    return view.at(batch, head(row), first_token + query(row));
  }

  WS_DEVICE Range visible_keys(const AttentionParams& params, int row) const {
    const int position = origin + query(row);
    return {ws::max(position + 1 - int(params.window), valid.start),
            ws::min(position + int(params.window_right), valid.stop - 1) + 1};
  }

  // Where a valid key lies in k and v. A page outside the pool gives wrong values, but no wrong address.
  struct Slot {
    int batch, row;
  };
  WS_DEVICE Slot slot(const AttentionParams& params, uint32 key) const {
    if (kPageSize == 0) return {sequence, int(key)};
    constexpr uint32 kPageSlots = ws::max(kPageSize, 1);
    const int page = params.page_table[sequence * int64{uint32(params.capacity) / kPageSlots} + key / kPageSlots];
    return {clamped(page, 0, params.pages - 1), int(key % kPageSlots)};
  }

 private:
  // Finds the sequence that a row tile of packed queries belongs to. Only the device knows the lengths, so sequence s
  // is given the row tiles from `first_tile(s)` on, which are enough for it, with at most one to spare. The tokens
  // before the first sequence and after the last count as two more sequences, which have no keys.
  WS_DEVICE void find_packed_sequence(const AttentionParams& params, int& row_tile, int& queries) {
    const int sequences = params.sequences, tokens = queries;
    const auto start = [&](int s) {
      return s < 0 ? 0 : s > sequences ? tokens : clamped(params.cu_seqlens_q[s], 0, tokens);
    };
    const auto first_tile = [&](int s) { return start(s) * kGroup / kBlockM + s + 1; };
    sequence = -1;
    for (int after = sequences + 1; after - sequence > 1;) {
      const int middle = (sequence + after) / 2;
      if (first_tile(middle) <= row_tile) {
        sequence = middle;
      } else {
        after = middle;
      }
    }
    first_token = start(sequence);
    queries = ws::max(start(sequence + 1) - first_token, 0);
    row_tile = clamped(row_tile - first_tile(sequence), 0, ceil_div(queries * kGroup, kBlockM));
  }

  WS_DEVICE void find_keys(const AttentionParams& params, int queries) {
    const int stop = params.kv_lengths ? clamped(params.kv_lengths[sequence], 0, params.capacity) : params.capacity;
    const int start = params.kv_starts ? clamped(params.kv_starts[sequence], 0, stop) : 0;
    origin = stop - queries;
    valid = {ws::max(start, origin + 1 - int(params.window)), stop};
    const Range first = visible_keys(params, 0), last = visible_keys(params, rows - 1);
    unmasked = {last.start, first.stop};
    first_key = first.start / kBlockN * kBlockN;
    tiles = first.start < last.stop ? ceil_div(last.stop - first_key, kBlockN) : 0;
  }
};

}  // namespace ws
