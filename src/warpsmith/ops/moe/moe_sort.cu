// Sorts the pairs by expert, and cuts each expert's into full tiles and a rest. Every block counts all the pairs,
// which is quick, and places its own share. A warp owns a stretch of that and a counter for each expert. So an expert's
// pairs keep their order, and a sum over them gives the same bits every time.
#include "ops/moe/grouping.cuh"

constexpr int kWarps = WARPS, kTileTokens = TILE_TOKENS;
constexpr int kThreads = kWarps * kWarp;

WS_DEVICE int count_bits(uint32 bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return (bits + (bits >> 4) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

// Calls `use(pair, expert)` for every `kStride`-th pair from `first` on, with kDepth ids in flight. Whole warps call
// it.
template <int kDepth, int kStride>
WS_DEVICE void each_pair(const GivenRoutes<ID, WEIGHT>& routes, int first, int end, auto use) {
  for (; first - lane_index() < end; first += kDepth * kStride) {
    int experts[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) experts[i] = routes.expert(ws::min(first + i * kStride, end - 1));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) use(first + i * kStride, first + i * kStride < end ? experts[i] : kNoExpert);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_sort(GivenRoutes<ID, WEIGHT> routes, int pairs, Grouping grouping) {
  __shared__ uint32 cursors[kWarps][kExperts], claims[kWarps][kExperts];
  uint32 *cursor = cursors[warp_index()], *claim = claims[warp_index()];
  // Earlier blocks' pairs are counted in claims that are not needed yet, and later ones' with the last warp's.
  uint32 *earlier = claims[0], *later = cursors[kWarps - 1];
  const int stretch = ceil_div(pairs, gridDim.x * kWarps), block_first = blockIdx.x * kWarps * stretch;
  const int first = block_first + warp_index() * stretch, end = ws::min(pairs, first + stretch);

  for (int expert = lane_index(); expert < kExperts; expert += kWarp) cursor[expert] = claim[expert] = 0;
  sync_block();
  pdl_wait_and_launch();
  each_pair<1, kWarp>(routes, first + lane_index(), end, [&](int, int expert) {
    if (expert != kNoExpert) atomic_add(cursor + expert, 1u);
  });
  each_pair<16, kThreads>(routes, threadIdx.x, pairs, [&](int pair, int expert) {
    const bool before = pair < block_first, after = pair >= block_first + kWarps * stretch;
    if (expert != kNoExpert && (before || after)) atomic_add((before ? earlier : later) + expert, 1u);
  });
  sync_block();

  for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) {  // from counts to places within the expert
    int size = earlier[expert];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const int count = cursors[warp][expert];
      cursors[warp][expert] = size, size += count;
    }
    claims[0][expert] = size;
  }
  sync_block();

  int pairs_before = 0, tiles_before = 0;
  for (int expert = lane_index(); expert - lane_index() < kExperts;
       expert += kWarp) {  // each warp, for its own cursors
    const int size = expert < kExperts ? claims[0][expert] : 0, parts = ceil_div(size, kTileTokens);
    const int start = pairs_before + warp_running_sum(size) - size;
    const int first_tile = tiles_before + warp_running_sum(parts) - parts;
    pairs_before = shuffle(start + size, kWarp - 1), tiles_before = shuffle(first_tile + parts, kWarp - 1);
    if (expert >= kExperts) continue;
    cursor[expert] += start;
    if (blockIdx.x > 0) continue;
    if (warp_index() == 0) grouping.starts[expert] = start;
    for (int part = warp_index(); part < parts; part += kWarps) {
      const int done = part * kTileTokens;
      grouping.tiles[first_tile + part] = {expert, start + done, ws::min(kTileTokens, size - done)};
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    grouping.starts[kExperts] = pairs_before, *grouping.tile_count = tiles_before, *grouping.drawn = 0;
  }
  sync_block();
  for (int expert = lane_index(); expert < kExperts; expert += kWarp) claim[expert] = 0;
  sync_warp();

  // Lanes with the same expert find each other by a bit each.
  each_pair<1, kWarp>(routes, first + lane_index(), end, [&](int pair, int expert) {
    const bool routed = expert != kNoExpert;
    const uint32 own = 1u << lane_index();
    if (routed) atomic_add(claim + expert, own);
    sync_warp();
    const uint32 lanes = routed ? claim[expert] : 0;
    const int place = routed ? cursor[expert] + count_bits(lanes & own - 1) : 0;
    if (routed) grouping.pairs[place] = pair;
    sync_warp();
    if (lanes >> lane_index() == 1) cursor[expert] = place + 1, claim[expert] = 0;
    sync_warp();
  });
}
