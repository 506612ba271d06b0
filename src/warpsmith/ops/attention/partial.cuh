// Attention over some of the keys, not yet divided by its total, and how several such results become one.
// The warps of a block meet this way in shared memory, and the blocks of a long context in global memory.
#pragma once

#include "tile.cuh"

namespace ws {

constexpr int kBandHeads = 8;  // the query heads that share one `mma`

// Finite, so that a share with no keys weighs 2^(kNoScore - peak) = 0 and never makes a NaN.
constexpr float kNoScore = -3e38f;

// One head's largest score, and its sum of 2^(score - peak).
struct alignas(8) Weight {
  float peak, total;
};

// Four consecutive output values of one head: what a thread owns while results are merged.
constexpr int kCellValues = 4;
struct Cell {
  Weight weight;
  float sums[kCellValues];
};

// Cells lie in the order in which a warp's lanes hold them, so neither side meets a bank conflict.
template <int kHeads, int kWidth>
struct Partial {
  static constexpr int kBands = ceil_div(kHeads, kBandHeads);
  static constexpr int kLines = ceil_div(kWidth, kLineValues);
  static constexpr int kCells = kBands * kBandHeads * kLines * kLineValues / kCellValues;

  Vector<float, kCellValues> sums[kCells];
  Weight weights[kBands * kBandHeads];

  // A lane holds two heads of each band, and two cells of each line of those.
  WS_DEVICE static int cell(int band, int line, int odd_head, int odd_cell) {
    return (((band * kLines + line) * 2 + odd_head) * 2 + odd_cell) * kWarp + lane_index();
  }
  WS_DEVICE static int head(uint32 cell) {
    return cell / (4 * kWarp * kLines) * kBandHeads + cell % 4 * 2 + cell / (2 * kWarp) % 2;
  }
  WS_DEVICE static int column(uint32 cell) {
    return cell / (4 * kWarp) % kLines * kLineValues + (cell % kWarp / 4 * 2 + cell / kWarp % 2) * kCellValues;
  }

  WS_DEVICE void store(int cell, const Cell& value) {
    sums[cell] = Vector<float, kCellValues>::of(value.sums);
    if (column(cell) == 0) weights[head(cell)] = value.weight;
  }
};

// One cell over `count` partial results, always in the same order. `kAtOnce` of them share a round trip.
template <int kAtOnce, class Partial>
WS_DEVICE Cell merge(const Partial* partials, int count, int cell) {
  Cell merged{{kNoScore, 0.0f}, {}};
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    Weight weights[kAtOnce];
    Vector<float, kCellValues> sums[kAtOnce];
    float peak = merged.weight.peak;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      weights[i] = {kNoScore, 0.0f};
      sums[i] = {};
      if (first + i >= count) continue;
      weights[i] = partials[first + i].weights[Partial::head(cell)];
      sums[i] = partials[first + i].sums[cell];
    }
#pragma unroll
    for (const Weight& weight : weights) peak = fmaxf(peak, weight.peak);

    const float fade = fast_exp2(merged.weight.peak - peak);
    merged.weight = {peak, merged.weight.total * fade};
#pragma unroll
    for (float& sum : merged.sums) sum *= fade;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float share = fast_exp2(weights[i].peak - peak);
      merged.weight.total += share * weights[i].total;
#pragma unroll
      for (int j = 0; j < kCellValues; ++j) merged.sums[j] += share * sums[i][j];
    }
  }
  return merged;
}

template <class Factor>
WS_DEVICE void scale_sums(Cell& cell, Factor factor) {
#pragma unroll
  for (int i = 0; i < kCellValues; ++i) cell.sums[i] *= factor(i);
}

// A sink is one more score, with a value of zero.
WS_DEVICE void add_sink(Cell& cell, float score) {
  const float peak = fmaxf(cell.weight.peak, score), fade = fast_exp2(cell.weight.peak - peak);
  cell.weight = {peak, cell.weight.total * fade + fast_exp2(score - peak)};
  scale_sums(cell, [&](int) { return fade; });
}

template <class Element>
WS_DEVICE void store_output(const Cell& cell, Element* address) {
  const float scale = fast_reciprocal(cell.weight.total);
  const uint64 low = pack<Element>(cell.sums[0] * scale, cell.sums[1] * scale);
  const uint64 high = pack<Element>(cell.sums[2] * scale, cell.sums[3] * scale);
  *reinterpret_cast<uint64*>(address) = high << 32 | low;
}

// True, in all its threads, for the last of `blocks` blocks to call. That block may then read, with ordinary
// loads, whatever the others wrote before their calls. It leaves `arrivals` at zero for the next launch.
WS_DEVICE bool arrives_last(uint32* arrivals, uint32 blocks) {
  __shared__ bool last;
  sync_block();
  if (threadIdx.x == 0) {
    fence_device();
    last = atomic_add(arrivals, 1u) == blocks - 1;
    if (last) {
      fence_device();
      *arrivals = 0;
    }
  }
  sync_block();
  return last;
}

}  // namespace ws
