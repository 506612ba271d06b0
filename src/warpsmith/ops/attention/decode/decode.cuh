// The body of decode attention, which has one query a sequence.
//
// A block owns (a KV head with its query heads, a sequence, a split of the context), and its warps take the split's KV
// tiles in turn. If rows are very wide, all the warps share each tile's columns instead. The grid knows only shapes, so
// each block finds from the sequence's length how many splits are worth their merge, and the rest leave at once.
//
// A short context costs two barriers, and a trip to L2 for each round of tiles. A long one adds a merge of the splits,
// by the last block to finish or by `merge_splits`.
#pragma once

#include "block.cuh"
#include "kv_pipeline.cuh"
#include "ops/attention/kv_cache.cuh"

namespace ws {

constexpr bool kLatent = LATENT;  // MLA: the values are the keys' leading columns
constexpr bool kSinks = SINKS;    // whether there may be any
constexpr int kWarps = WARPS;
constexpr int kWarpsPerRow = WARPS_PER_ROW;                 // 1, or all the warps
constexpr int kDepth = KEYS_PER_WARP / kTileKeys;           // the tiles that a warp holds in registers
constexpr int kSplitKvThreshold = SPLIT_KV_THRESHOLD;       // a context of up to so many keys is not split
constexpr int kTilesPerSplit = KEYS_PER_SPLIT / kTileKeys;  // that are worth one more split
constexpr bool kLastBlockMerges = LAST_BLOCK_MERGES;

constexpr int kThreads = kWarps * kWarp, kPipelines = kWarps / kWarpsPerRow;

using Keys = KvTile<KvElement, kHeadDim, Side::kKeys, kWarpsPerRow>;
using Values = KvTile<KvElement, kLatent ? kHeadDim : kHeadDimV, Side::kValues, kWarpsPerRow>;
using Softmax = OnlineSoftmax<Element, kBlockHeads, Keys, Values, BlockPartial>;
using StagedRow = uint128[Softmax::kQueryStride / kVec];

struct DecodeParams {
  KvElement *keys, *values;
  const int* page_table;
  int64 page_table_stride;
  Scales q_scale, k_scale, v_scale;
  const float* sinks;  // or null
  Element* output;
  // These two are null if the grid has one split. If kLastBlockMerges, the counters count the splits that have
  // finished, and are zero before and after the launch. Otherwise they tell `merge_splits` how many splits there were.
  BlockPartial* partials;  // [sequences, gridDim.x, gridDim.z]
  uint32* counters;        // [sequences, gridDim.x]
};

// The positions of the first and the last visible key.
struct KeyRange {
  int first, last;
  bool padding;
};

struct KvScales {
  float key, value;
};

// Calls `visit(index, offset in the block's output)` for this thread's vectors of a `BlockPartial`.
template <class Visit>
WS_DEVICE void for_each_vec(Visit visit) {
#pragma unroll
  for (int first = 0; first < BlockPartial::kVecs; first += kThreads) {
    const int index = first + threadIdx.x, head = BlockPartial::head(index), column = BlockPartial::column(index);
    if (head < block::heads() && column < kHeadDimV) visit(index, head * kHeadDimV + column);
  }
}

WS_DEVICE void report_splits(const DecodeParams& params, int splits) {
  if (!kLastBlockMerges && params.counters && blockIdx.z == 0 && threadIdx.x == 0)
    params.counters[block::index()] = splits;
}

// `Inputs` is the policy that says where the queries come from: `FusedRope` or `StridedInputs`. It does the PDL wait.
//
//   visible_keys     the keys of the block's sequence
//   table_row        its row of the page table
//   leave            what a block with no keys to read does
//   load_tables      starts the loads that `stage_queries` needs
//   start_pipeline   starts to load every `stride`-th KV tile from the `index`-th
//   stage_queries    puts the block's queries in shared memory, and ends with a barrier
//   gate, store      the epilogue of a partial result, and of a finished one
template <class Inputs>
WS_DEVICE void decode(const DecodeParams& params, const Inputs& inputs, int context, int window) {
  constexpr bool kScaled = Inputs::kScaled;  // whether `params` may have scales
  const int split = blockIdx.z;
  Element* output = params.output + block::first_row() * kHeadDimV;

  const KeyRange range = inputs.visible_keys(context, window);
  const int tiles = range.last / kTileKeys - range.first / kTileKeys + 1;
  const int splits =
      range.last - range.first < kSplitKvThreshold ? 1 : ws::min<int>(ceil_div(tiles, kTilesPerSplit), gridDim.z);
  if (range.padding || split >= splits) return inputs.leave(output);

  __shared__ StagedRow staged[Inputs::kStagedRows];
  const int* pages = params.page_table + inputs.table_row() * params.page_table_stride;
  auto tables = inputs.load_tables(pages, range);
  auto pipeline = inputs.start_pipeline(pages, range, staged, split * kPipelines + uniform(warp_index() / kWarpsPerRow),
                                        splits * kPipelines);

  const KvScales scales{kScaled ? params.k_scale[block::kv_head()] : 1.0f,
                        kScaled ? params.v_scale[block::kv_head()] : 1.0f};
  __shared__ float sinks[kBlockHeads];
  const bool adds_sinks = kSinks && params.sinks && split == 0;  // so that each is counted once
  if (adds_sinks && threadIdx.x < kBlockHeads) sinks[threadIdx.x] = params.sinks[block::head(threadIdx.x)] * kLog2E;

  inputs.stage_queries(tables, pipeline, range, scales, staged);
  report_splits(params, splits);

  Softmax softmax(reinterpret_cast<Element*>(staged), [&](int row) {
    return inputs.softmax_scale * (kScaled ? params.q_scale[block::head(row)] * scales.key : 1.0f) * kLog2E;
  });
  pipeline.drain(softmax);

  // A lone pipeline, with no sink or scale to apply, has the split's result already.
  if (kLatent && kPipelines == 1 && splits > 1)
    return softmax.store(params.partials[block::index() * gridDim.z + split]);
  BlockPartial* warp_partials = static_cast<BlockPartial*>(dynamic_shared());
  softmax.store(warp_partials[warp_index() / kWarpsPerRow]);
  sync_block();

  BlockPartial* partials = params.partials + block::index() * gridDim.z;
  for_each_vec([&](int index, int at) {
    PartialVec merged = merge<kPipelines>(warp_partials, kPipelines, index);
    if (kSinks && adds_sinks) add_sink(merged, sinks[BlockPartial::head(index)]);
    if constexpr (kScaled) scale_output(merged, [&](int) { return scales.value; });
    inputs.gate(merged, index);
    if (splits == 1) {
      inputs.store(merged, index, output + at);
    } else {
      partials[split].store(index, merged);
    }
  });
  if constexpr (kLastBlockMerges) {
    constexpr int kSplitsAtOnce = 8;  // loaded together; more would slow the merge of a few
    if (splits == 1 || !arrives_last(params.counters + block::index(), splits)) return;
    for_each_vec([&](int index, int at) { store_output(merge<kSplitsAtOnce>(partials, splits, index), output + at); });
  }
}

}  // namespace ws
