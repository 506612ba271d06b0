// Partial results: attention over some of the keys, not yet divided by row_sum, and how several are merged. The warps
// of a block merge theirs in shared memory, and the splits of a long context in global memory (split-KV).
#pragma once

#include "kv_tile.cuh"

namespace ws {

constexpr int kMmaHeads = 8;  // the query heads that share one `mma`

// The row_max before any key. It is finite, so that a part with no keys gets a share of 0, and not NaN.
constexpr float kInitialMax = -3e38f;

// One head's largest score, and its sum of 2^(score - row_max).
struct alignas(8) SoftmaxState {
  float row_max, row_sum;
};

// Four consecutive output values of one head: what a thread owns while results are merged.
constexpr int kPartialVec = 4;
struct PartialVec {
  SoftmaxState state;
  float output[kPartialVec];
};

// The partial result of a block's heads. Vectors lie in the order in which a warp's lanes hold them, so neither the
// writer nor the reader has bank conflicts.
template <int kBlockHeads, int kHeadDim>
struct Partial {
  static constexpr int kHeadTiles = ceil_div(kBlockHeads, kMmaHeads);
  static constexpr int kSegments = ceil_div(kHeadDim, kSegmentColumns);
  static constexpr int kVecs = kHeadTiles * kMmaHeads * kSegments * kSegmentColumns / kPartialVec;

  Vector<float, kPartialVec> output[kVecs];
  SoftmaxState states[kHeadTiles * kMmaHeads];

  // A lane holds two heads of each head tile, and two vectors of each segment of those.
  WS_DEVICE static int vec_index(int head_tile, int segment, int odd_head, int odd_vec) {
    return (((head_tile * kSegments + segment) * 2 + odd_head) * 2 + odd_vec) * kWarp + lane_index();
  }
  WS_DEVICE static int head(uint32 index) {
    return index / (4 * kWarp * kSegments) * kMmaHeads + index % 4 * 2 + index / (2 * kWarp) % 2;
  }
  WS_DEVICE static int column(uint32 index) {
    return index / (4 * kWarp) % kSegments * kSegmentColumns +
           (index % kWarp / 4 * 2 + index / kWarp % 2) * kPartialVec;
  }

  WS_DEVICE void store(int index, const PartialVec& value) {
    output[index] = Vector<float, kPartialVec>::of(value.output);
    if (column(index) == 0) states[head(index)] = value.state;
  }
};

// Merges one vector of `count` partial results, always in the same order. `kAtOnce` of them are loaded together.
template <int kAtOnce, class Partial>
WS_DEVICE PartialVec merge(const Partial* partials, int count, int index) {
  PartialVec merged{{kInitialMax, 0.0f}, {}};
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    SoftmaxState states[kAtOnce];
    Vector<float, kPartialVec> output[kAtOnce];
    float row_max = merged.state.row_max;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      states[i] = {kInitialMax, 0.0f};
      output[i] = {};
      if (first + i >= count) continue;
      states[i] = partials[first + i].states[Partial::head(index)];
      output[i] = partials[first + i].output[index];
    }
#pragma unroll
    for (const SoftmaxState& state : states) row_max = fmaxf(row_max, state.row_max);

    const float rescale = fast_exp2(merged.state.row_max - row_max);
    merged.state = {row_max, merged.state.row_sum * rescale};
#pragma unroll
    for (float& sum : merged.output) sum *= rescale;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float share = fast_exp2(states[i].row_max - row_max);
      merged.state.row_sum += share * states[i].row_sum;
#pragma unroll
      for (int j = 0; j < kPartialVec; ++j) merged.output[j] += share * output[i][j];
    }
  }
  return merged;
}

template <class Factor>
WS_DEVICE void scale_output(PartialVec& part, Factor factor) {
#pragma unroll
  for (int i = 0; i < kPartialVec; ++i) part.output[i] *= factor(i);
}

// A sink is one more score, with a value of zero.
WS_DEVICE void add_sink(PartialVec& part, float score) {
  const float row_max = fmaxf(part.state.row_max, score), rescale = fast_exp2(part.state.row_max - row_max);
  part.state = {row_max, part.state.row_sum * rescale + fast_exp2(score - row_max)};
  scale_output(part, [&](int) { return rescale; });
}

template <class Element>
WS_DEVICE void store_output(const PartialVec& part, Element* address) {
  const float scale = fast_reciprocal(part.state.row_sum);
  const uint64 low = pack<Element>(part.output[0] * scale, part.output[1] * scale);
  const uint64 high = pack<Element>(part.output[2] * scale, part.output[3] * scale);
  *reinterpret_cast<uint64*>(address) = high << 32 | low;
}

// Returns true, in all its threads, for the last of `blocks` blocks to call. That block may then read, with ordinary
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
