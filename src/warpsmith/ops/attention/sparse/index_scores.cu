// score[row, group] = sum over the heads of relu(query . the group's key), for the rows that have groups to choose
// among.
//
// A block owns a tile of rows, and the warps of a tile's blocks take its groups in turn. A warp reads its keys straight
// into registers, as the A operand of `mma`, and keeps them for the whole tile. B is one head of eight rows, so the sum
// over the heads never leaves a lane, and a sequence's drafts cost nothing more. A dot product may take its terms in
// any order, so both operands are used just as they were loaded.
#include "ops/attention/sparse/indexer.cuh"

using namespace ws;

using Element = ELEMENT;
constexpr int kThreads = THREADS, kWarps = kThreads / kWarp;
constexpr int kKeyTiles = KEY_TILES, kWarpGroups = 16 * kKeyTiles;
constexpr int kVec = 8, kSteps = ceil_div(kIndexDim, 4 * kVec);

WS_DEVICE int quad() { return lane_index() / 4; }
WS_DEVICE int column(int step) { return (4 * step + lane_index() % 4) * kVec; }
WS_DEVICE uint128 load(const Element* head, int step) {
  const bool within = kIndexDim % (4 * kVec) == 0 || column(step) < kIndexDim;
  return within ? *reinterpret_cast<const uint128*>(head + column(step)) : uint128{};
}

// A lane has its columns of groups `quad`, `quad + 8` and so on.
struct Keys {
  uint128 vec[2 * kKeyTiles][kSteps];

  // Groups past the last repeat it.
  WS_DEVICE Keys(const Element* group_keys, const int* pages, int first_group, int groups) {
    const Element* keys[2 * kKeyTiles];
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i)
      keys[i] = group_keys + place_of(pages, ws::min(first_group + 8 * i + quad(), groups - 1)) * kIndexDim;
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles * kSteps; ++i) vec[i / kSteps][i % kSteps] = load(keys[i / kSteps], i % kSteps);
  }

  // scores += relu(K @ Q^T), where `head` is that of this lane's row.
  WS_DEVICE void score(const Element* head, float (&scores)[kKeyTiles][4]) const {
    float dots[kKeyTiles][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint128 query = load(head, step);
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const int tile = i / 2, w = i % 2 * 2;
        const uint128 &top = vec[2 * tile][step], &bottom = vec[2 * tile + 1][step];
        mma<Element>(dots[tile], {top.word[w], bottom.word[w], top.word[w + 1], bottom.word[w + 1]},
                     {query.word[w], query.word[w + 1]});
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i) scores[i / 4][i % 4] += fmaxf(dots[i / 4][i % 4], 0.0f);
  }
};

// `scores` is [end_row - first_row, stride]. A tile has up to a warp's worth of rows, which may be of several
// sequences.
extern "C" __global__ void __launch_bounds__(kThreads)
    index_scores(const Element* queries, const Element* group_keys, PagedRows batch, int first_row, int end_row,
                 int tile_rows, float* scores, int stride) {
  pdl_wait_and_launch();
  const int tile_start = first_row + blockIdx.y * tile_rows, tile_end = ws::min(tile_start + tile_rows, end_row);
  for (int start = tile_start, stop; start < tile_end; start = stop) {
    const int own_row = start + lane_index();
    const bool in_sequence = own_row < tile_end && batch.rows.has_earlier(own_row, lane_index());
    const int groups = warp_max(uint32(in_sequence ? batch.length(own_row) / kGroupSize : 0));
    stop = start + warp_total(in_sequence);
    if (groups <= kTopGroups) continue;

    const int all_warps = gridDim.x * kWarps, warp = blockIdx.x * kWarps + warp_index();
    for (int first_group = warp * kWarpGroups; first_group < groups; first_group += all_warps * kWarpGroups) {
      const Keys keys(group_keys, batch.pages(start), first_group, groups);
      for (int eight = start; eight < stop; eight += 8) {
        const Element* heads = queries + int64{ws::min(eight + quad(), stop - 1)} * kIndexHeads * kIndexDim;
        float sums[kKeyTiles][4] = {};
#pragma unroll 4
        for (int head = 0; head < kIndexHeads; ++head) keys.score(heads + head * kIndexDim, sums);
#pragma unroll
        for (int i = 0; i < 4 * kKeyTiles; ++i) {
          const int row = eight + lane_index() % 4 * 2 + i % 2, group = first_group + i / 2 * 8 + quad();
          if (row < stop && group < groups) scores[int64{row - first_row} * stride + group] = sums[i / 4][i % 4];
        }
      }
    }
  }
}
