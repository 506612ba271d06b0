// Sorts the pairs by expert, and cuts each expert's into the fewest tiles, of even sizes. One block does it all, by
// counting. The order within an expert is left to chance: no pair's result depends on its neighbours.
#include "ops/moe/pair_tile.cuh"

constexpr int kTileTokens = TILE_TOKENS;

extern "C" __global__ void __launch_bounds__(kThreads) sort_pairs(Routes routes, int pairs, Sorted sorted, int tiles) {
  __shared__ uint32 cursor[kExperts];
  __shared__ int used_tiles;
  const auto each_pair = [&](auto use) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
      const int expert = routes.expert(pair);
      if (expert != kNoExpert) use(pair, expert);
    }
  };

  for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) cursor[expert] = 0;
  pdl_wait_and_launch();
  sync_block();
  each_pair([&](int, int expert) { atomic_add(&cursor[expert], 1u); });
  sync_block();

  if (warp_index() == 0) {  // turns sizes into starts, 32 experts at a time
    int pairs_before = 0, tiles_before = 0;
    for (int expert = lane_index(); expert - lane_index() < kExperts; expert += kWarp) {
      const int size = expert < kExperts ? cursor[expert] : 0, parts = ceil_div(size, kTileTokens);
      const int pairs_end = pairs_before + warp_running_sum(size), tiles_end = tiles_before + warp_running_sum(parts);
      int first = pairs_end - size;
      if (expert < kExperts) cursor[expert] = first;
      for (int left = parts; left > 0; --left) {
        const int share = (pairs_end - first) / left;
        sorted.tiles[tiles_end - left] = {expert, first, share};
        first += share;
      }
      pairs_before = shuffle(pairs_end, kWarp - 1), tiles_before = shuffle(tiles_end, kWarp - 1);
    }
    if (lane_index() == 0) used_tiles = tiles_before;
  }
  sync_block();

  each_pair([&](int pair, int expert) { sorted.pairs[atomic_add(&cursor[expert], 1u)] = pair; });
  for (int tile = used_tiles + threadIdx.x; tile < tiles; tile += kThreads) sorted.tiles[tile] = {};
}
