// Sorts the assignments by expert, and cuts each expert's into full tiles and a remainder.
//
// Every block counts all the assignments, which is quick, and places its share of them. A warp owns a range of that
// share, and a counter for each expert. So the sort is stable, and a sum over an expert's rows always gives the same
// bits.
#include "ops/moe/common.cuh"

constexpr int kWarps = WARPS, kTileTokens = TILE_TOKENS;
constexpr int kThreads = kWarps * kWarp;

WS_DEVICE int count_bits(uint32 bits) {
  bits -= bits >> 1 & 0x55555555;
  bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
  return (bits + (bits >> 4) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

// Calls `use(assignment, expert)` for every `kStride`-th assignment from `first` on, with kLoadsInFlight ids in flight.
// Whole warps call it.
template <int kLoadsInFlight, int kStride>
WS_DEVICE void each_assignment(const GivenRoutes& routes, int first, int end, auto use) {
  for (; first - lane_index() < end; first += kLoadsInFlight * kStride) {
    int experts[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) experts[i] = routes.expert(ws::min(first + i * kStride, end - 1));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      use(first + i * kStride, first + i * kStride < end ? experts[i] : kNoExpert);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_sort(GivenRoutes routes, int assignments, SortedAssignments sorted) {
  __shared__ uint32 cursors[kWarps][kExperts], claims[kWarps][kExperts];
  uint32 *cursor = cursors[warp_index()], *claim = claims[warp_index()];
  // Earlier blocks' assignments are counted in claims that are not needed yet, and later ones' with the last warp's.
  uint32 *earlier = claims[0], *later = cursors[kWarps - 1];
  const int per_warp = ceil_div(assignments, gridDim.x * kWarps), block_first = blockIdx.x * kWarps * per_warp;
  const int first = block_first + warp_index() * per_warp, end = ws::min(assignments, first + per_warp);

  for (int expert = lane_index(); expert < kExperts; expert += kWarp) cursor[expert] = claim[expert] = 0;
  sync_block();
  pdl_wait_and_launch();
  each_assignment<1, kWarp>(routes, first + lane_index(), end, [&](int, int expert) {
    if (expert != kNoExpert) atomic_add(cursor + expert, 1u);
  });
  each_assignment<16, kThreads>(routes, threadIdx.x, assignments, [&](int assignment, int expert) {
    const bool before = assignment < block_first, after = assignment >= block_first + kWarps * per_warp;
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

  int rows_before = 0, tiles_before = 0;
  // Each warp adds the experts' starts to its cursors.
  for (int expert = lane_index(); expert - lane_index() < kExperts; expert += kWarp) {
    const int size = expert < kExperts ? claims[0][expert] : 0, parts = ceil_div(size, kTileTokens);
    const int start = rows_before + warp_running_sum(size) - size;
    const int first_tile = tiles_before + warp_running_sum(parts) - parts;
    rows_before = shuffle(start + size, kWarp - 1), tiles_before = shuffle(first_tile + parts, kWarp - 1);
    if (expert >= kExperts) continue;
    cursor[expert] += start;
    if (blockIdx.x > 0) continue;
    if (warp_index() == 0) sorted.starts[expert] = start;
    for (int part = warp_index(); part < parts; part += kWarps) {
      const int done = part * kTileTokens;
      sorted.tiles[first_tile + part] = {expert, start + done, ws::min(kTileTokens, size - done)};
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    sorted.starts[kExperts] = rows_before, *sorted.tile_count = tiles_before, *sorted.tile_counter = 0;
  }
  sync_block();
  for (int expert = lane_index(); expert < kExperts; expert += kWarp) claim[expert] = 0;
  sync_warp();

  // Lanes with the same expert find each other by a bit each.
  each_assignment<1, kWarp>(routes, first + lane_index(), end, [&](int assignment, int expert) {
    const bool routed = expert != kNoExpert;
    const uint32 lane_bit = 1u << lane_index();
    if (routed) atomic_add(claim + expert, lane_bit);
    sync_warp();
    const uint32 lanes = routed ? claim[expert] : 0;
    const int place = routed ? cursor[expert] + count_bits(lanes & lane_bit - 1) : 0;
    if (routed) sorted.assignments[place] = assignment;
    sync_warp();
    if (lanes >> lane_index() == 1) cursor[expert] = place + 1, claim[expert] = 0;
    sync_warp();
  });
}
