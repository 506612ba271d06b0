// The assignments of each expert, for the skinny GEMMs. Every block sorts them for itself in shared memory, by a
// counting sort. That takes about a microsecond, where a launch for it would take three and leave its result in
// global memory.
#pragma once

#include "ops/gemm/skinny_gemm.cuh"
#include "ops/moe/decode.cuh"

constexpr int kMaxAssignments = MAX_ASSIGNMENTS;

// Where in an expert's matrix a warp works.
struct Part {
  int first_row, split;
};

template <class Config>
struct Groups {
  struct Group {
    uint16 expert, first, size;
  };
  uint32 cursor[kExperts];
  Group group[kExperts < kMaxAssignments ? kExperts : kMaxAssignments];  // experts that have a assignment, in order
  uint16 sorted[kMaxAssignments];  // in any order within a group: no assignment's result depends on its neighbours
  int count;

  WS_DEVICE void build(const GivenRoutes& routes, int assignments) {
    for (int expert = threadIdx.x; expert < kExperts; expert += Config::kThreads) cursor[expert] = 0;
    sync_block();
    each_assignment(routes, assignments, [&](int, int expert) { atomic_add(&cursor[expert], 1u); });
    if (warp_index() == 0) lay_out();
    sync_block();
    each_assignment(routes, assignments,
                    [&](int assignment, int expert) { sorted[atomic_add(&cursor[expert], 1u)] = assignment; });
  }

  // Multiplies this warp's items: `first`, `first + stride` and so on. Each group is kParts items, and
  // `place(part)` gives one's first row and split of K. `input(assignment)` and `use(pass, assignment, acc)` are as for
  // a SkinnyGemm, and `ready()` comes before the first input is read.
  template <int kWidth, int kParts, class BlockAddress, class Load, class Ready, class Input, class Use>
  WS_DEVICE void multiply(int first, int stride, BlockAddress place, Load load, Ready ready, Input input,
                          Use use) const {
    uint32 item = first;
    int done = 0;  // of the item's assignments
    const auto take = [&]() -> Pass {
      if (item >= count * kParts) return {};
      const Group current = group[item / kParts];
      const Part part = place(item % kParts);
      const Pass pass{current.expert, part.first_row, part.split, current.first + done,
                      ws::min(current.size - done, Config::kPassTokens)};
      done += pass.tokens;
      if (done == current.size) item += stride, done = 0;
      return pass;
    };
    const auto sorted_input = [&](int index) { return input(sorted[index]); };

    Pass pass = take();
    SkinnyGemm<Config, Element, kWidth, Load, decltype(sorted_input)> gemm(load, sorted_input, pass, ready);
    while (pass.tokens) {
      const Pass next = take();
      gemm.multiply(pass, next, [&](int index, const auto& acc) { use(pass, sorted[index], acc); });
      pass = next;
    }
  }

 private:
  template <class Use>
  WS_DEVICE static void each_assignment(const GivenRoutes& routes, int assignments, Use use) {
#pragma unroll 1
    for (int assignment = threadIdx.x; assignment < assignments; assignment += Config::kThreads) {
      const int expert = routes.expert(assignment);
      if (expert != kNoExpert) use(assignment, expert);
    }
    sync_block();
  }

  // Turns sizes into starts. One prefix sum counts the assignments in its low half and the groups in its high half.
  WS_DEVICE void lay_out() {
    constexpr int kPerLane = (kExperts + kWarp - 1) / kWarp;
    const int first = lane_index() * kPerLane, end = ws::min(first + kPerLane, kExperts);
    const auto tally = [](uint32 size) { return size ? size + (1u << 16) : 0; };
    uint32 lane_total = 0;
    for (int expert = first; expert < end; ++expert) lane_total += tally(cursor[expert]);
    uint32 before = warp_running_sum(lane_total) - lane_total;
    for (int expert = first; expert < end; ++expert) {
      const uint16 size = cursor[expert], start = before;
      if (size) group[before >> 16] = {static_cast<uint16>(expert), start, size};
      cursor[expert] = start;
      before += tally(size);
    }
    if (lane_index() == kWarp - 1) count = before >> 16;
  }
};
