// A call of attention, and the share of it that a block takes at one time.
//
// The rows of a sequence and cache head are its queries, each with all the heads of its group. So a block reads a key
// once for the whole group, and a short chunk of a prompt still fills the products.
#pragma once

#include "e4m3.cuh"
#include "ops/attention/scales.cuh"

namespace ws {

using Query = QUERY;
using Cache = CACHE;  // the same, or e4m3
using Output = OUTPUT;
constexpr int kKeyWidth = KEY_WIDTH, kWholeValueWidth = VALUE_WIDTH;
// A warp has the registers for 256 columns of output. Wider values are split between two works, which both compute all
// of the scores. The second takes the last 256 columns, so any that they share are written twice with the same bits.
constexpr int kValueWidth = ws::min(kWholeValueWidth, 256), kValueSplits = ceil_div(kWholeValueWidth, kValueWidth);
constexpr int kGroup = GROUP;
constexpr int kPageSize = PAGE_SIZE;  // 0 without a page table
constexpr int kWarps = WARPS;         // that multiply
constexpr int kBands = BANDS;         // of rows, a warp
constexpr int kKeys = KEYS;           // a tile

constexpr int kBandRows = 16;
constexpr int kRows = kWarps * kBands * kBandRows;

template <class Value>
struct View {
  Value* data;
  int64 batch_stride, head_stride, row_stride;

  WS_DEVICE Value* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// See call.py. Whatever is optional there may be null here.
struct Call {
  View<const Query> q;
  View<const Cache> k, v;
  View<Output> output;
  View<float> lse;
  const float* sinks;
  const int *kv_starts, *kv_lengths, *page_table, *q_starts;
  Scales q_scale, k_scale, v_scale;
  int64 sequences, queries, cache_heads, capacity, pages;
  int64 window, ahead;  // a query sees `window` keys up to its own, and so many after it
  // The works are `row_tiles` for each of `streams`, which are the cache heads of every batch of q. So many streams as
  // share L2 go `together`.
  int64 streams, together, row_tiles;

  WS_DEVICE int works() const { return streams * row_tiles * kValueSplits; }
};

WS_DEVICE int clamped(int value, int low, int high) { return ws::min(ws::max(value, low), high); }

// The keys from `start` to `stop - 1`.
struct Range {
  int start, stop;

  WS_DEVICE bool holds(int key) const { return start <= key && key < stop; }
  WS_DEVICE bool holds_tile(int first_key) const { return start <= first_key && first_key + kKeys <= stop; }
};

// Up to kRows rows, and the tiles of keys that they see.
struct Work {
  int batch, sequence, cache_head;  // the batch is 0 if q is packed
  int first_token;                  // of the sequence, in q
  int first_row, rows;              // there is nothing to do unless `rows` is positive
  int origin;                       // the slot at which the sequence's first query stands
  Range present;                    // some query of the sequence sees these. Other slots may hold anything.
  Range common;                     // every row of this work sees these
  int first_key, tiles;
  int value_split;

  // Within the streams that go together the last rows come first, since under a causal mask they take longest.
  // Counting down also leaves a whole set of streams for the end, whose short works even out the blocks.
  WS_DEVICE static Work numbered(const Call& call, int number) {
    const int value_split = number % kValueSplits;  // neighbours, so that they read the same keys at the same time
    number = (call.works() - 1 - number) / kValueSplits;
    const int together = call.together, row_tiles = call.row_tiles, cache_heads = call.cache_heads;
    const int first_stream = number / (together * row_tiles) * together, rest = number - first_stream * row_tiles;
    const int streams = ws::min<int>(together, call.streams - first_stream), stream = first_stream + rest % streams;

    Work work{.batch = stream / cache_heads, .sequence = stream / cache_heads, .cache_head = stream % cache_heads};
    int row_tile = rest / streams, queries = call.queries;
    if (call.q_starts) work.find_packed_sequence(call, row_tile, queries);
    if (kValueSplits > 1) work.value_split = value_split;
    work.first_row = row_tile * kRows;
    work.rows = ws::min(queries * kGroup - work.first_row, kRows);
    if (work.rows > 0 && 0 <= work.sequence && work.sequence < call.sequences) work.find_keys(call, queries);
    return work;
  }

  WS_DEVICE int query(int row) const { return uint32(first_row + row) / kGroup; }
  WS_DEVICE int head(int row) const { return cache_head * kGroup + uint32(first_row + row) % kGroup; }
  WS_DEVICE int first_column() const { return value_split * (kWholeValueWidth - kValueWidth); }
  WS_DEVICE int tile_key(int tile) const { return first_key + tile * kKeys; }

  template <class Value>
  WS_DEVICE Value* row_in(const View<Value>& view, int row) const {
    return view.at(batch, head(row), first_token + query(row));
  }

  WS_DEVICE Range seen_by(const Call& call, int row) const {
    const int own = origin + query(row);
    return {ws::max(own + 1 - int(call.window), present.start), ws::min(own + int(call.ahead), present.stop - 1) + 1};
  }

  // Where a present key lies in k and v. A page outside the pool gives wrong values, but no wrong address.
  struct Place {
    int batch, row;
  };
  WS_DEVICE Place place(const Call& call, uint32 key) const {
    if (kPageSize == 0) return {sequence, int(key)};
    constexpr uint32 kSlots = ws::max(kPageSize, 1);
    const int page = call.page_table[sequence * int64{uint32(call.capacity) / kSlots} + key / kSlots];
    return {clamped(page, 0, call.pages - 1), int(key % kSlots)};
  }

 private:
  // Only the device knows the lengths. So sequence s has the row tiles from `first_tile(s)` on, which leaves each one
  // enough, and at most one to spare. Tokens before the first sequence and after the last are two more, with no keys.
  WS_DEVICE void find_packed_sequence(const Call& call, int& row_tile, int& queries) {
    const int sequences = call.sequences, tokens = queries;
    const auto start = [&](int s) { return s < 0 ? 0 : s > sequences ? tokens : clamped(call.q_starts[s], 0, tokens); };
    const auto first_tile = [&](int s) { return start(s) * kGroup / kRows + s + 1; };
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
    row_tile = clamped(row_tile - first_tile(sequence), 0, ceil_div(queries * kGroup, kRows));
  }

  WS_DEVICE void find_keys(const Call& call, int queries) {
    const int stop = call.kv_lengths ? clamped(call.kv_lengths[sequence], 0, call.capacity) : call.capacity;
    const int start = call.kv_starts ? clamped(call.kv_starts[sequence], 0, stop) : 0;
    origin = stop - queries;
    present = {ws::max(start, origin + 1 - int(call.window)), stop};
    const Range first = seen_by(call, 0), last = seen_by(call, rows - 1);
    common = {last.start, first.stop};
    first_key = first.start / kKeys * kKeys;
    tiles = first.start < last.stop ? ceil_div(last.stop - first_key, kKeys) : 0;
  }
};

}  // namespace ws
