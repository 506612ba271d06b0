// The pairs of each expert. Every block works this out for itself in shared memory, by a counting sort: that
// takes about a microsecond, where a launch for it would take three and leave its result in global memory.
#pragma once

#include "ops/moe/layer.cuh"
#include "ops/tile_product.cuh"

constexpr int kMaxPairs = MAX_PAIRS;

struct Part {
  int first_row, member;
};

struct Groups {
  struct Group {
    uint16 expert, first, size;
  };
  uint32 cursor[kExperts];
  Group group[kExperts < kMaxPairs ? kExperts : kMaxPairs];  // experts that have a pair, in order
  uint16 sorted[kMaxPairs];  // in any order within a group: no pair's result depends on its neighbours
  int count;

  WS_DEVICE void build(const Routes& routes, int pairs) {
    for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) cursor[expert] = 0;
    sync_block();
    each_pair(routes, pairs, [&](int, int expert) { atomic_add(&cursor[expert], 1u); });
    if (warp_index() == 0) lay_out();
    sync_block();
    each_pair(routes, pairs, [&](int pair, int expert) { sorted[atomic_add(&cursor[expert], 1u)] = pair; });
  }

  // Multiplies this warp's items: `first`, `first + stride` and so on. Each group is kParts items, and
  // `place(part)` gives one's first row and team member. `input(pair)` and `use(pass, pair, sums)` are as for a
  // TileProduct, and `ready()` comes before the first input is read.
  template <int kWidth, int kParts, class Place, class Load, class Ready, class Input, class Use>
  WS_DEVICE void multiply(int first, int stride, Place place, Load load, Ready ready, Input input, Use use) const {
    uint32 item = first;
    int done = 0;  // of the item's pairs
    const auto take = [&]() -> Pass {
      if (item >= count * kParts) return {};
      const Group own = group[item / kParts];
      const Part part = place(item % kParts);
      const Pass pass{own.expert, part.first_row, part.member, own.first + done, ws::min(own.size - done, kPassTokens)};
      done += pass.tokens;
      if (done == own.size) item += stride, done = 0;
      return pass;
    };
    const auto sorted_input = [&](int index) { return input(sorted[index]); };

    Pass pass = take();
    TileProduct<Element, kWidth, Load, decltype(sorted_input)> product(load, sorted_input, pass, ready);
    while (pass.tokens) {
      const Pass next = take();
      product.multiply(pass, next, [&](int index, const auto& sums) { use(pass, sorted[index], sums); });
      pass = next;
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
    const int first = lane_index() * kPerLane, end = ws::min(first + kPerLane, kExperts);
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
