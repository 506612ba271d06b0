// Matrix times vector on the FP32 units. A warp owns a few rows and its lanes take consecutive runs, so each
// load is 512 contiguous bytes. Where rows alone would not fill the GPU, a team of warps shares them.
#pragma once

#include "ops/input.cuh"
#include "ops/rows.cuh"
#include "ops/team.cuh"
#include "ops/tiles.cuh"

using OwnTeam = ws::Team<kWarps, kTeam>;
constexpr int kBlockRows = OwnTeam::kPerBlock * kRows;

#if STAGED
template <class Stored, int kRun, int kWidth, bool kNormed = false>
using Input = ws::StagedInput<Stored, kRun, kWidth, kThreads, kNormed>;
#else
template <class Stored, int kRun, int kWidth, bool kNormed = false>
  requires(!kNormed)
using Input = ws::DirectInput<Stored, kRun>;
#endif

// Adds to `sums` this lane's part of the product of some rows, `kRuns` long, with `x`.
//
// `load(run)` gives the rows' runs, kDepth at a time, so that a whole batch is in flight at once. `ready()` comes
// after the first batch is issued and must leave `x` committed. Each run counts `share(run)` times; a lane past the
// end repeats the last run, and that counts for nothing.
template <int kRuns, int kCount, class X, class Load, class Ready, class Share>
WS_DEVICE void warp_product(float (&sums)[kCount], const X& x, Load load, Ready ready, Share share) {
  using Weights = decltype(load(0));
  constexpr int kBatch = kDepth * OwnTeam::kLanes;
  constexpr bool kEven = kRuns % kBatch == 0;
  int first = 0;
  const auto place = [&](int step) { return first + step * OwnTeam::kLanes + OwnTeam::lane(); };
  const auto run = [&](int step) { return kEven ? place(step) : ws::smaller(place(step), kRuns - 1); };
  Weights batch[kDepth];
  const auto load_batch = [&] {
#pragma unroll
    for (int step = 0; step < kDepth; ++step) batch[step] = load(run(step));
    ws::keep_loads_above();
  };

  load_batch();
  ready();
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      float values[Weights::kRun];
      x.run(run(step), values);
      const float times = share(run(step)) * (kEven || place(step) < kRuns);
      batch[step].each([&](int row, const auto& weights) { sums[row] = fmaf(times, weights.dot(values), sums[row]); });
    }
    first += kBatch;
    if (kRuns <= kBatch || first >= kRuns) return;
    load_batch();
  }
}

template <int kRuns, int kCount, class X, class Load, class Ready>
WS_DEVICE void warp_product(float (&sums)[kCount], const X& x, Load load, Ready ready) {
  warp_product<kRuns>(sums, x, load, ready, [](int) { return 1.0f; });
}
