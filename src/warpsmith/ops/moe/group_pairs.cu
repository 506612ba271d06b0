// Sorts the pairs by expert, and cuts each expert's into full tiles and a rest. One block does it all, by counting.
// A warp owns a stretch of the pairs and a counter for each expert. So an expert's pairs keep their order, and a sum
// over them gives the same bits every time.
#include "ops/moe/grouping.cuh"

constexpr int kWarps = WARPS, kTileTokens = TILE_TOKENS;
constexpr int kDepth = 4;  // ids that a lane has in flight

WS_DEVICE int count_bits(uint32 bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return (bits + (bits >> 4) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    group_pairs(GivenRoutes<ID, WEIGHT> routes, int pairs, Grouping grouping) {
  __shared__ uint32 cursors[kWarps][kExperts], claims[kWarps][kExperts];
  uint32 *cursor = cursors[warp_index()], *claim = claims[warp_index()];
  const int stretch = ceil_div(pairs, kWarps), end = smaller(pairs, (warp_index() + 1) * stretch);
  const auto each_pair = [&](auto use) {
    for (int first = warp_index() * stretch; first < end; first += kDepth * kWarp) {
      const auto pair = [&](int i) { return first + i * kWarp + lane_index(); };
      int experts[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) experts[i] = pair(i) < end ? routes.expert(pair(i)) : kNoExpert;
#pragma unroll
      for (int i = 0; i < kDepth; ++i) use(pair(i), experts[i]);
    }
  };

  for (int expert = lane_index(); expert < kExperts; expert += kWarp) cursor[expert] = claim[expert] = 0;
  wait_for_inputs();
  sync_warp();
  each_pair([&](int, int expert) {
    if (expert != kNoExpert) atomic_add(cursor + expert, 1u);
  });
  sync_block();

  if (warp_index() == 0) {  // turns counts into places, 32 experts at a time
    int pairs_before = 0, tiles_before = 0;
    for (int expert = lane_index(); expert - lane_index() < kExperts; expert += kWarp) {
      int size = 0;
      for (int warp = 0; warp < kWarps && expert < kExperts; ++warp) size += cursors[warp][expert];
      const int parts = ceil_div(size, kTileTokens);
      const int first = pairs_before + warp_running_sum(size) - size;
      const int first_tile = tiles_before + warp_running_sum(parts) - parts;
      for (int warp = 0, place = first; warp < kWarps && expert < kExperts; ++warp) {
        place += cursors[warp][expert];
        cursors[warp][expert] = place - cursors[warp][expert];
      }
      for (int part = 0, done = 0; part < parts; ++part, done += kTileTokens) {
        grouping.tiles[first_tile + part] = {expert, first + done, smaller(kTileTokens, size - done)};
      }
      if (expert < kExperts) grouping.starts[expert] = first;
      pairs_before = shuffle(first + size, kWarp - 1), tiles_before = shuffle(first_tile + parts, kWarp - 1);
    }
    if (lane_index() == 0) grouping.starts[kExperts] = pairs_before, *grouping.tile_count = tiles_before;
  }
  sync_block();

  each_pair([&](int pair, int expert) {  // lanes with the same expert find each other by a bit each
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
