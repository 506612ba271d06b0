// The pairs of each expert. Every block works this out for itself in shared memory, by a counting sort: that
// takes about a microsecond, where a launch for it would take three and leave its result in global memory.
#pragma once

#include "ops/moe/layer.cuh"
#include "ops/tile_product.cuh"

constexpr int kMostPairs = MOST_PAIRS;

struct Groups {
  struct Group {
    uint16 expert, first, size;
  };
  uint32 cursor[kExperts];
  Group group[kExperts < kMostPairs ? kExperts : kMostPairs];  // experts that have a pair, in order
  uint16 sorted[kMostPairs];  // in any order within a group: no pair's result depends on its neighbours
  int count;

  WS_DEVICE void build(const Routes& routes, int pairs) {
    for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) cursor[expert] = 0;
    sync_block();
    each_pair(routes, pairs, [&](int, int expert) { atomic_add(&cursor[expert], 1u); });
    if (warp_index() == 0) lay_out();
    sync_block();
    each_pair(routes, pairs, [&](int pair, int expert) { sorted[atomic_add(&cursor[expert], 1u)] = pair; });
  }

  // Calls `pass(expert, pairs, how many)` on the group, in as few passes as a TileProduct needs.
  template <class Pass>
  WS_DEVICE void each_pass(int index, Pass pass) const {
    const Group own = group[index];
    for (int done = 0; done < own.size; done += kPassTokens) {
      pass(own.expert, sorted + own.first + done, smaller(own.size - done, kPassTokens));
    }
  }

 private:
  template <class Use>
  WS_DEVICE static void each_pair(const Routes& routes, int pairs, Use use) {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
      const int expert = routes.expert(pair);
      if (expert != kNoExpert) use(pair, expert);
    }
    sync_block();
  }

  // Turns sizes into starts. One running sum counts the pairs in its low half and the groups in its high
  // half.
  WS_DEVICE void lay_out() {
    constexpr int kPerLane = (kExperts + kWarp - 1) / kWarp;
    const int first = lane_index() * kPerLane, end = smaller(first + kPerLane, kExperts);
    const auto tally = [](uint32 size) { return size ? size + (1u << 16) : 0; };
    uint32 own = 0;
    for (int expert = first; expert < end; ++expert) own += tally(cursor[expert]);
    uint32 before = warp_running_sum(own) - own;
    for (int expert = first; expert < end; ++expert) {
      const uint16 size = cursor[expert], start = before;
      if (size) group[before >> 16] = {static_cast<uint16>(expert), start, size};
      cursor[expert] = start;
      before += tally(size);
    }
    if (lane_index() == kWarp - 1) count = before >> 16;
  }
};
