// Matrix times vector on the FP32 units. A warp owns a few rows and its lanes take consecutive runs, so each
// load is 512 contiguous bytes. Where rows alone would not fill the GPU, a team of warps shares them.
#pragma once

#include "ops/rows.cuh"

namespace ws {

// A warp's place in a block of `kWarps`, cut into teams of `kTeam`.
template <int kWarps, int kTeam>
struct Team {
  static constexpr int kLanes = kTeam * kWarp;
  static constexpr int kPerBlock = kWarps / kTeam;

  WS_DEVICE static int index() { return threadIdx.x / kLanes; }
  WS_DEVICE static int lane() { return threadIdx.x % kLanes; }

  // Lane i of each warp gets the team's sum of values[i].
  template <int kCount>
  WS_DEVICE static float sum(const float (&values)[kCount]) {
    static_assert(kCount <= kWarp);
    float total = fold<1>(values);
    if constexpr (kTeam > 1) {
      __shared__ float partial[kWarps][kWarp];
      partial[warp_index()][lane_index()] = total;
      sync_block();
      total = 0.0f;
#pragma unroll
      for (int member = 0; member < kTeam; ++member) total += partial[index() * kTeam + member][lane_index()];
    }
    return total;
  }

 private:
  // A butterfly in which partners swap halves: about kCount shuffles, where a sum each would take 5 kCount.
  template <int kMask, int kCount>
  WS_DEVICE static float fold(const float (&values)[kCount]) {
    if constexpr (kMask == kWarp) {
      return values[0];
    } else {
      float kept[(kCount + 1) / 2];
      const bool odd = lane_index() & kMask;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float first = values[i], second = values[smaller(i + 1, kCount - 1)];
        kept[i / 2] = (odd ? second : first) + shuffle_xor(odd ? first : second, kMask);
      }
      return fold<2 * kMask>(kept);
    }
  }
};

// One token's activations. With `kNormed` they are RMS-normalised on the way in: the gain is applied to each
// value, and the division, which is the same for all, to the finished sums.
template <class Stored, int kWidth, bool kNormed>
struct Input {
  const Stored* values;
  const float* gain;

  WS_DEVICE void prefetch_gain() const {
    if (kNormed && threadIdx.x == 0 && blockIdx.x + blockIdx.y == 0) prefetch(gain, kWidth * sizeof(float));
  }

  // Adds `share` of `rows` times this run to the first sums, and of its squares to the last.
  template <class Weights, int kCount>
  WS_DEVICE void multiply(const Weights& rows, int run, float share, float (&sums)[kCount]) const {
    static_assert(kCount == Weights::kRows + kNormed);
    constexpr int kRun = Weights::kRun;
    const auto stored = Vector<Stored, kRun>::load(values + run * kRun);
    float x[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = stored[i];
    if constexpr (kNormed) {
      const auto gains = Vector<float, kRun>::load(gain + run * kRun);
      float squares = 0.0f;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        squares = fmaf(x[i], x[i], squares);
        x[i] *= gains[i];
      }
      sums[kCount - 1] = fmaf(share, squares, sums[kCount - 1]);
    }
    rows.each([&](int row, const auto& reader) { sums[row] = fmaf(share, reader.dot(x), sums[row]); });
  }

  // `total` is the team's sum of those, a row a lane.
  template <int kRows>
  WS_DEVICE static float normalise(float total, float epsilon) {
    if constexpr (kNormed) total *= fast_rsqrt(shuffle(total, kRows) * (1.0f / kWidth) + epsilon);
    return total;
  }
};

// Takes a team through `kRuns` runs, `kDepth` a lane at a time: `load(run)` for the whole batch, so that all
// of it is in flight at once, then `use(rows, run, share)`. `ready()` comes between the two, the first time.
// A lane past the end repeats the last run, with a share of 0 instead of 1.
template <class Team, int kRuns, int kDepth, class Load, class Ready, class Use>
WS_DEVICE void walk_runs(Load load, Ready ready, Use use) {
  constexpr int kBatch = kDepth * Team::kLanes;
  constexpr bool kEven = kRuns % kBatch == 0;
#pragma unroll 1
  for (int first = 0; first < kRuns; first += kBatch) {
    const auto place = [&](int step) { return first + step * Team::kLanes + Team::lane(); };
    const auto run = [&](int step) { return kEven ? place(step) : smaller(place(step), kRuns - 1); };
    decltype(load(0)) batch[kDepth];
#pragma unroll
    for (int step = 0; step < kDepth; ++step) batch[step] = load(run(step));
    if (first == 0) ready();
    keep_loads_above();
#pragma unroll
    for (int step = 0; step < kDepth; ++step) use(batch[step], run(step), kEven || place(step) < kRuns ? 1.0f : 0.0f);
  }
}

}  // namespace ws
