// A decode step's attention in one launch: norm, RoPE, the cache write, and the softmax over the paged cache.
//
// A block owns (a cache head with its query heads, a sequence, a split of the context), and its warps take
// the split's tiles in turn. The grid knows only shapes, so each block finds from the sequence's length how
// many splits are worth their merge; the rest leave at once.
//
// Only `qkv` comes from the previous kernel, so the first tiles are in registers before the wait. After it
// a short context costs two barriers and a trip to L2 a round. A long one adds a merge by its last block.
#include "prologue.cuh"
#include "stream.cuh"

using namespace ws;

constexpr float kScale = SCALE;
constexpr int kHeads = BLOCK_HEADS;  // the query heads of a block: the whole group, unless that is very large
constexpr int kWarps = WARPS;
constexpr int kDepth = WARP_KEYS / kTileRows;  // the tiles that a warp holds in registers
constexpr int kSoloKeys = SOLO_KEYS;           // up to here, more rounds in one block beat a merge of several
constexpr int kResident = RESIDENT;            // the blocks that must fit in a multiprocessor's registers

constexpr int kThreads = kWarps * kWarp;
constexpr int kGroup = kQueryHeads / kCacheHeads;
constexpr int kGroupBlocks = ceil_div(kGroup, kHeads);
constexpr int kLookAhead = 2;     // further tiles a warp brings into L2, enough to cover a short context
constexpr int kSplitsAtOnce = 8;  // merged in one round trip; more would slow the merge of a few

// The prologue makes all the block's rows at once: its queries, then the new key and the new value.
constexpr int kKeyRow = kHeads, kValueRow = kHeads + 1, kRows = kHeads + 2;
WS_DEVICE constexpr int lanes_per_row() {
  int lanes = kWarp;
  while (lanes * kRows > kThreads) lanes /= 2;
  return lanes;
}
constexpr int kRowLanes = lanes_per_row();

using Attention = Softmax<Element, kHeads, kWidth>;
using Result = Attention::Result;
static_assert(sizeof(Result) == PARTIAL_BYTES);

// Calls `visit(cell, offset in the block's output)` for this thread's cells of the first `heads` heads.
template <class Visit>
WS_DEVICE void each_cell(int heads, Visit visit) {
#pragma unroll
  for (int first = 0; first < Result::kCells; first += kThreads) {
    const int cell = first + threadIdx.x, head = Result::head(cell), column = Result::column(cell);
    if (head < heads && column < kWidth) visit(cell, head * kWidth + column);
  }
}

// `context` bounds the positions. `partials` is [sequences, gridDim.x, splits]. `arrivals` is [pages,
// gridDim.x], all zero: a sequence counts under the page that it writes, which no other can be writing.
extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    decode_attention(const Element* qkv, PrologueTables tables, const int* positions, const int* page_table,
                     int64 page_table_stride, int context, int window, Element* keys, Element* values, Result* partials,
                     uint32* arrivals, Element* output) {
  const int cache_head = blockIdx.x / kGroupBlocks, split = blockIdx.z;
  const int64 sequence = blockIdx.y;
  const int earlier_heads = blockIdx.x % kGroupBlocks * kHeads;
  const int first_head = cache_head * kGroup + earlier_heads, heads = smaller(kHeads, kGroup - earlier_heads);
  output += (sequence * kQueryHeads + first_head) * kWidth;

  const int position = positions[sequence];
  const bool padding = position < 0 || position >= context;
  const int first = larger(position - (window - 1), 0);
  const int tiles = position / kTileRows - first / kTileRows + 1;
  const int splits = position - first < kSoloKeys ? 1 : smaller<int>(ceil_div(tiles, kWarps * kDepth), gridDim.z);
  if (padding || split >= splits) {
    wait_for_inputs();
    if (split == 0) each_cell(heads, [&](int, int at) { store_output({{0.0f, 1.0f}, {}}, output + at); });
    return;
  }

  const int* pages = page_table + sequence * page_table_stride;
  const int last_page = pages[position / kPageTokens];
  const int row = threadIdx.x / kRowLanes;
  const int head =
      row < kKeyRow ? first_head + smaller(row, heads - 1) : (row == kKeyRow ? kFirstKey : kFirstValue) + cache_head;
  Prologue<kRowLanes> prologue(tables, head, position);
  const int warp = shuffle(warp_index(), 0);  // tells the compiler that the branches on it cannot diverge
  const int64 in_page = cache_offset(0, cache_head, 0);
  Stream<Element, kWidth, kPageTokens, kDepth> stream(
      {keys + in_page, values + in_page, pages, cache_offset(1, 0, 0), first, position}, split * kWarps + warp,
      splits * kWarps);
  stream.look_ahead(kLookAhead);
  wait_for_inputs();

  __shared__ Words staged[kRows][Attention::kQueryStride / kPieceValues];
  const auto staged_row = [&](int index) { return reinterpret_cast<Element*>(staged[index]); };
  prologue.run(qkv + sequence * kAllHeads * kWidth);
  if (row < kKeyRow) prologue.store(staged_row(row), [](int column) { return Attention::query_place(column); });
  if (row == kKeyRow || row == kValueRow) prologue.store(staged_row(row));
  sync_block();
  if (split == 0 && earlier_heads == 0 && (row == kKeyRow || row == kValueRow)) {
    prologue.store((row == kKeyRow ? keys : values) + cache_offset(last_page, cache_head, position));
  }

  Result* warp_results = static_cast<Result*>(dynamic_shared());
  Attention attention(staged_row(0), kScale * kLog2E);
  stream.drain(attention, staged_row(kKeyRow), staged_row(kValueRow));
  attention.store(warp_results[warp_index()]);
  sync_block();

  partials += (sequence * gridDim.x + blockIdx.x) * gridDim.z;
  each_cell(heads, [&](int cell, int at) {
    const Cell merged = merge<kWarps>(warp_results, kWarps, cell);
    if (splits == 1) {
      store_output(merged, output + at);
    } else {
      partials[split].store(cell, merged);
    }
  });
  if (splits == 1 || !arrives_last(arrivals + int64{last_page} * gridDim.x + blockIdx.x, splits)) return;
  each_cell(heads, [&](int cell, int at) { store_output(merge<kSplitsAtOnce>(partials, splits, cell), output + at); });
}
