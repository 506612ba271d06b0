// The heads that a block of decode attention owns, and how their results leave it.
#pragma once

#include "heads.cuh"
#include "partial.cuh"

namespace ws {

constexpr int kHeads = BLOCK_HEADS;  // the query heads of a block: the whole group, unless that is very large
constexpr int kValueWidth = VALUE_WIDTH;

constexpr int kGroup = kQueryHeads / kCacheHeads;
constexpr int kGroupBlocks = ceil_div(kGroup, kHeads);

using Result = Partial<kHeads, kValueWidth>;
static_assert(sizeof(Result) == PARTIAL_BYTES);

// The grid is (a cache head and some of its group, a sequence).
namespace block {

WS_DEVICE int cache_head() { return blockIdx.x / kGroupBlocks; }
WS_DEVICE int earlier_heads() { return blockIdx.x % kGroupBlocks * kHeads; }  // of its group
WS_DEVICE int first_head() { return cache_head() * kGroup + earlier_heads(); }
WS_DEVICE int heads() { return ws::min(kHeads, kGroup - earlier_heads()); }
WS_DEVICE int head(int row) { return first_head() + ws::min(row, heads() - 1); }  // spare rows repeat the last

WS_DEVICE int64 sequence() { return blockIdx.y; }
WS_DEVICE int64 first_row() { return sequence() * kQueryHeads + first_head(); }
WS_DEVICE int64 index() { return sequence() * gridDim.x + blockIdx.x; }  // the same in each of its splits

}  // namespace block

// For a row that may have had no visible key. `log_sums` is [sequences, kQueryHeads], or null.
WS_DEVICE void store_finished(Cell cell, int index, Element* address, float* log_sums) {
  const auto [peak, total] = cell.weight;
  if (log_sums && Result::column(index) == 0) {
    log_sums[block::first_row() + Result::head(index)] = (peak + fast_log2(total)) * (1.0f / kLog2E);
  }
  if (total == 0.0f) cell.weight.total = 1.0f;
  store_output(cell, address);
}

}  // namespace ws
