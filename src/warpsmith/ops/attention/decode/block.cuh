// The heads that a block of decode attention owns, and how it stores their output.
#pragma once

#include "ops/attention/heads.cuh"
#include "partial.cuh"

namespace ws {

constexpr int kBlockHeads = BLOCK_HEADS;  // query heads: the whole GQA group, unless that is very large
constexpr int kHeadDimV = HEAD_DIM_V;

constexpr int kGroup = kQueryHeads / kKvHeads;
constexpr int kGroupBlocks = ceil_div(kGroup, kBlockHeads);

using BlockPartial = Partial<kBlockHeads, kHeadDimV>;
static_assert(sizeof(BlockPartial) == PARTIAL_BYTES);

// The grid is (a KV head and some of its group, a sequence, a split).
namespace block {

WS_DEVICE int kv_head() { return blockIdx.x / kGroupBlocks; }
WS_DEVICE int earlier_heads() { return blockIdx.x % kGroupBlocks * kBlockHeads; }  // of its group
WS_DEVICE int first_head() { return kv_head() * kGroup + earlier_heads(); }
WS_DEVICE int heads() { return ws::min(kBlockHeads, kGroup - earlier_heads()); }
WS_DEVICE int head(int row) { return first_head() + ws::min(row, heads() - 1); }  // spare rows repeat the last

WS_DEVICE int64 sequence() { return blockIdx.y; }
WS_DEVICE int64 first_row() { return sequence() * kQueryHeads + first_head(); }
WS_DEVICE int64 index() { return sequence() * gridDim.x + blockIdx.x; }  // the same in each of its splits

}  // namespace block

// Stores the output and the LSE of a row that may have had no visible key. `lse` is [sequences, kQueryHeads], or
// null.
WS_DEVICE void store_finished(PartialVec part, int index, Element* address, float* lse) {
  const auto [row_max, row_sum] = part.state;
  if (lse && BlockPartial::column(index) == 0) {
    lse[block::first_row() + BlockPartial::head(index)] = (row_max + fast_log2(row_sum)) * (1.0f / kLog2E);
  }
  if (row_sum == 0.0f) part.state.row_sum = 1.0f;
  store_output(part, address);
}

}  // namespace ws
