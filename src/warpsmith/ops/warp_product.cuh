// Matrix times vector on the FP32 units. A team of lanes owns a few rows and takes their runs in turn, so its loads
// are contiguous. The team is a warp, or several where rows alone would not fill the GPU, or part of one where
// rows are short.
#pragma once

#include "ops/input.cuh"
#include "ops/rows.cuh"
#include "ops/team.cuh"
#include "ops/tiles.cuh"

constexpr int kLanes = kTeam * ws::kWarp / GROUPS_PER_WARP;
using OwnTeam = ws::Team<kThreads, kLanes>;
constexpr int kBlockRows = OwnTeam::kPerBlock * kRows;

#if SMEM_INPUT
template <class Stored, int kRun, int kWidth, bool kNormed = false>
using Input = ws::StagedInput<Stored, kRun, kWidth, kThreads, kNormed>;
#else
template <class Stored, int kRun, int kWidth, bool kNormed = false>
  requires(!kNormed)
using Input = ws::DirectInput<Stored, kRun>;
#endif

// Adds to `sums` this lane's part of the product of some rows, `kRuns` long, with `x`.
//
// `load(run)` gives the rows' runs. kDepth of them are in flight, and each is replaced as soon as it is used, so
// that decoding overlaps the memory's work. `ready()` comes after the first are issued and must leave `x` committed.
// Each run counts `share(run)` times; a lane past the end repeats the last run, and that counts for nothing.
template <int kRuns, int kCount, class X, class Load, class Ready, class Share>
WS_DEVICE void warp_product(float (&sums)[kCount], const X& x, Load load, Ready ready, Share share) {
  using Weights = decltype(load(0));
  constexpr int kSteps = ws::ceil_div(kRuns, kLanes), kRing = ws::min(kDepth, kSteps);
  constexpr bool kEven = kRuns % kLanes == 0;
  const auto place = [](int step) { return step * kLanes + OwnTeam::lane(); };
  const auto run = [&](int step) { return kEven ? place(step) : ws::min(place(step), kRuns - 1); };

  Weights ring[kRing];
#pragma unroll
  for (int step = 0; step < kRing; ++step) ring[step] = load(run(step));
  ws::keep_loads_above();
  ready();

#pragma unroll 1
  for (int first = 0; first < kSteps; first += kRing) {
#pragma unroll
    for (int slot = 0; slot < kRing; ++slot) {
      const int step = first + slot;
      if (kSteps % kRing && step >= kSteps) break;
      const auto values = x.run(run(step));
      const float times = share(run(step)) * (kEven || place(step) < kRuns);
      ring[slot].each([&](int row, const auto& weights) { sums[row] = fmaf(times, weights.dot(values), sums[row]); });
      if (step + kRing < kSteps) ring[slot] = load(run(step + kRing));
      if (kSteps > kRing || Weights::kRun > 8) ws::keep_loads_above();
    }
  }
}

template <int kRuns, int kCount, class X, class Load, class Ready>
WS_DEVICE void warp_product(float (&sums)[kCount], const X& x, Load load, Ready ready) {
  warp_product<kRuns>(sums, x, load, ready, [](int) { return 1.0f; });
}
