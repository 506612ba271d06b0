// Attention for one query a sequence. In the engine's step it is fused with the norms, RoPE and the cache write.
//
// A block owns (a cache head with its query heads, a sequence, a split of the context), and its warps take the
// split's tiles in turn. If rows are very wide they work as one team instead, and share out each tile's columns. The
// grid knows only shapes, so each block finds from the sequence's length how many splits are worth their merge; the
// rest leave at once.
//
// A short context costs two barriers and a trip to L2 a round. A long one adds a merge, by its last block or by
// `merge_splits`. In the engine's step only the projection comes from the previous kernel, so the first tiles are in
// registers before the wait.
#include "block.cuh"
#include "stream.cuh"
#if FUSED
#include "paged_head.cuh"
#include "prologue.cuh"
#else
#include "strided_head.cuh"
#endif
#if SHELVES
#include "shelf.cuh"
#endif

using namespace ws;

using Query = QUERY;  // Element or FP8
constexpr bool kFused = FUSED;
constexpr bool kLatent = LATENT;  // the values are the keys' leading columns
constexpr bool kSinks = SINKS;    // whether there may be any
constexpr float kScale = SCALE;
constexpr int kWarps = WARPS;
constexpr int kTeam = TEAM;                          // 1, or all the warps
constexpr int kDepth = WARP_KEYS / kTileRows;        // the tiles that a warp holds in registers
constexpr int kSoloKeys = SOLO_KEYS;                 // up to here, more rounds in one block beat a merge of several
constexpr int kSplitTiles = SPLIT_KEYS / kTileRows;  // that are worth one more split
constexpr int kResident = RESIDENT;                  // the blocks that must fit in an SM's registers
constexpr bool kMerges = MERGES;                     // whether the last block to finish merges the splits

constexpr int kThreads = kWarps * kWarp, kTeams = kWarps / kTeam;
constexpr int kSplitsAtOnce = 8;  // merged in one round trip; more would slow the merge of a few
constexpr bool kScaled = kFused ? !kSame<Stored, Element> : !kLatent;  // whether `Options` may have scales

using Keys = Tile<Stored, kWidth, Side::kKeys, kTeam>;
using Values = Tile<Stored, kLatent ? kWidth : kValueWidth, Side::kValues, kTeam>;
using Attention = Softmax<Element, kHeads, Keys, Values, Result>;

// Only a public call has these. `starts` may be null.
struct Layout {
  const int* starts;
  int64 pages;
  Strides queries, keys, values;
};

// Each pointer may be null.
struct Options {
  Scales query, key, value;
  const float* sinks;
  float* log_sums;
};

#if FUSED
constexpr int kLookAhead = 2;  // further tiles a warp brings into L2, enough to cover a short context

// The prologue makes all the block's rows at once: its queries, then the new key and the new value.
constexpr int kKeyRow = kHeads, kValueRow = kHeads + 1, kRows = kHeads + 2;
WS_DEVICE constexpr int lanes_per_row() {
  int lanes = kWarp;
  while (lanes * kRows > kThreads) lanes /= 2;
  return lanes;
}
#else
constexpr int kRows = kHeads;

#if SHELVES
using CallStream = ShelvedStream<StridedHead, Keys, Values, SHELVES>;
#else
using CallStream = Stream<StridedHead, Keys, Values, kDepth, kLatent>;
#endif

WS_DEVICE void stage_queries(const Query* queries, Strides strides, Element* staged) {
  constexpr uint32 kRowPieces = kWidth / kPieceValues, kPieces = ceil_div(kHeads * kRowPieces, kThreads);
  const auto row = [](int i) { return (i * kThreads + threadIdx.x) / kRowPieces; };
  const auto column = [](int i) { return (i * kThreads + threadIdx.x) % kRowPieces * kPieceValues; };
  queries += block::sequence() * strides.outer;
  Piece<Query> pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    pieces[i] = Piece<Query>::load(queries + block::head(row(i)) * strides.head + column(i));
  }
  sync_warp();  // or ptxas moves each load down to its use, for a round trip each
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    if (row(i) >= kHeads) break;
    uint32* words = reinterpret_cast<uint32*>(staged + row(i) * Attention::kQueryStride);
#pragma unroll
    for (int j = 0; j < 4; ++j) words[Attention::query_place(column(i) + 2 * j) / 2] = pieces[i].pair<Element>(j);
  }
}
#endif

// Calls `visit(cell, offset in the block's output)` for this thread's cells of the first `heads` heads.
template <class Visit>
WS_DEVICE void each_cell(int heads, Visit visit) {
#pragma unroll
  for (int first = 0; first < Result::kCells; first += kThreads) {
    const int cell = first + threadIdx.x, head = Result::head(cell), column = Result::column(cell);
    if (head < heads && column < kValueWidth) visit(cell, head * kValueWidth + column);
  }
}

// In the engine's step, `queries` is the projection, and `ends` are the new tokens' positions: one outside the
// `context` marks a padding row. In a public call they are the lengths, or null.
//
// `partials` is [sequences, gridDim.x, splits]. If kMerges, `counters` is [pages, gridDim.x], all zero: a sequence
// counts under the page that it writes, which no other can be writing. If not, they tell `merge_splits` how many there
// were.
extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    decode_attention(const Query* queries, PrologueTables tables, const int* ends, const int* page_table,
                     int64 page_table_stride, int context, int window, Stored* keys, Stored* values, Result* partials,
                     uint32* counters, Element* output, Layout layout, Options options, float scale) {
  const int split = blockIdx.z;
  const int cache_head = block::cache_head(), heads = block::heads();
  output += block::first_row() * kValueWidth;

#if FUSED
  const int last = ends[block::sequence()];
  const bool padding = last < 0 || last >= context;
  const int first = ws::max(last - (window - 1), 0);
#else
  pdl_wait_and_launch();
  const int stop = ends ? ws::min(ws::max(ends[block::sequence()], 0), context) : context;
  const int start = ws::max(ws::max(layout.starts ? layout.starts[block::sequence()] : 0, stop - window), 0);
  const int first = start < stop ? start : 0, last = start < stop ? stop - 1 : -1;
  constexpr bool padding = false;
#endif
  const int tiles = last / kTileRows - first / kTileRows + 1;
  const int splits = last - first < kSoloKeys ? 1 : ws::min<int>(ceil_div(tiles, kSplitTiles), gridDim.z);
  const bool reports = !kMerges && counters && split == 0 && threadIdx.x == 0;
  if (padding || split >= splits) {
    if (!kFused) return;
    pdl_wait_and_launch();
    if (reports) counters[block::index()] = 1;
    if (split == 0) each_cell(heads, [&](int, int at) { store_output({{0.0f, 1.0f}, {}}, output + at); });
    return;
  }

  __shared__ uint128 staged[kRows][Attention::kQueryStride / kPieceValues];
  const auto staged_query = [&](int row) { return reinterpret_cast<Element*>(staged[row]); };
  const int* pages = page_table + block::sequence() * page_table_stride;
#if FUSED
  const auto staged_row = [&](int row) { return reinterpret_cast<Stored*>(staged[row]); };
  const int last_page = pages[last / kPageTokens];
  const int row = threadIdx.x / lanes_per_row();
  Prologue<lanes_per_row()> prologue(
      tables, row < kKeyRow ? block::head(row) : (row == kKeyRow ? kFirstKey : kFirstValue) + cache_head, last);
#endif
  const int team = shuffle(warp_index() / kTeam, 0);  // tells the compiler that the branches on it cannot diverge
#if FUSED
  const int64 in_page = cache_offset(0, cache_head, 0);
  Stream<PagedHead, Keys, Values, kDepth, kLatent> stream(
      {keys + in_page, values + in_page, pages, cache_offset(1, 0, 0), first, last, staged_row(kKeyRow),
       staged_row(kValueRow)},
      split * kTeams + team, splits * kTeams);
#else
  CallStream stream({keys + StridedHead::origin(layout.keys, block::sequence(), cache_head),
                     values + StridedHead::origin(layout.values, block::sequence(), cache_head), layout.keys,
                     layout.values, pages, uint32(layout.pages - 1), first, last},
                    split * kTeams + team, splits * kTeams);
#endif

  const float key_scale = kScaled ? options.key[cache_head] : 1.0f;
  const float value_scale = kScaled ? options.value[cache_head] : 1.0f;
  __shared__ float sinks[kHeads];
  const bool sinking = kSinks && options.sinks && split == 0;  // so that each is counted once
  if (sinking && threadIdx.x < kHeads) sinks[threadIdx.x] = options.sinks[block::head(threadIdx.x)] * kLog2E;

#if FUSED
  if (kTeam == 1 || warp_index() == 0) stream.look_ahead(kLookAhead);
  pdl_wait_and_launch();
  queries += block::sequence() * kProjectedHeads * kWidth;
  prologue.run(queries);
  const float row_scale = row == kKeyRow ? key_scale : value_scale;
  if (row < kKeyRow) prologue.store(staged_query(row), 1.0f, [](int column) { return Attention::query_place(column); });
  if (row == kKeyRow || row == kValueRow) prologue.store(staged_row(row), row_scale);
  sync_block();
  if (split == 0 && block::earlier_heads() == 0 && (row == kKeyRow || row == kValueRow)) {
    prologue.store((row == kKeyRow ? keys : values) + cache_offset(last_page, cache_head, last), row_scale);
  }
#else
  stage_queries(queries, layout.queries, staged_query(0));
  sync_block();
#endif
  if (reports) counters[block::index()] = splits;

  Result* team_results = static_cast<Result*>(dynamic_shared());
  Attention attention(staged_query(0), [=](int row) {
    return (kFused ? kScale : scale) * (kScaled ? options.query[block::head(row)] * key_scale : 1.0f) * kLog2E;
  });
  stream.drain(attention);
  // A lone team with nothing to add has the block's result already.
  if (kLatent && kTeams == 1 && splits > 1) return attention.store(partials[block::index() * gridDim.z + split]);
  attention.store(team_results[warp_index() / kTeam]);
  sync_block();

  partials += block::index() * gridDim.z;
  each_cell(heads, [&](int cell, int at) {
    Cell merged = merge<kTeams>(team_results, kTeams, cell);
    if (kSinks && sinking) add_sink(merged, sinks[Result::head(cell)]);
    if constexpr (kScaled) scale_sums(merged, [&](int) { return value_scale; });
#if FUSED && GATED
    const Element* gate = queries + (projected(block::head(Result::head(cell))) + 1) * kWidth + Result::column(cell);
    scale_sums(merged, [&](int i) { return sigmoid(to_float(gate[i])); });
#endif
    if (splits == 1) {
      kFused ? store_output(merged, output + at) : store_finished(merged, cell, output + at, options.log_sums);
    } else {
      partials[split].store(cell, merged);
    }
  });
#if MERGES
  if (splits == 1 || !arrives_last(counters + int64{last_page} * gridDim.x + blockIdx.x, splits)) return;
  each_cell(heads, [&](int cell, int at) { store_output(merge<kSplitsAtOnce>(partials, splits, cell), output + at); });
#endif
}
