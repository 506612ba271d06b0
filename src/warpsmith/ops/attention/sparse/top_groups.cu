// Lists the kTopGroups groups with the best scores, and then the unfinished one, as in `Chosen` of layer.py.
//
// A block owns a row. A radix select finds the lowest score that is chosen, eleven bits at a time. Each warp then lists
// its own stretch of the groups, so the list is in order, and of equal scores the earliest are taken.
#include "ops/attention/sparse/indexer.cuh"

using namespace ws;

constexpr int kThreads = THREADS, kWarps = kThreads / kWarp;
constexpr int kKvHeads = KV_HEADS;
constexpr int kBins = 2048, kThreadBins = kBins / kThreads;
constexpr int kVec = 4, kWarpVec = kWarp * kVec;

// Four neighbouring scores as integers in the same order. Scores are not negative, and 0 stands for none.
struct KeyVec {
  uint32 key[kVec];
};

// A row's scores, of which each warp has one stretch.
struct Scores {
  const float* values;
  int count;

  // Calls `visit(first group, keys)` for this lane's vectors. All lanes of a warp make each call together.
  template <class Visit>
  WS_DEVICE void each(Visit visit) const {
    constexpr int kInFlight = 4;
    const int stretch = ceil_div(count, kWarps * kWarpVec) * kWarpVec;
    const int end = ws::min((warp_index() + 1) * stretch, count);
    for (int first = warp_index() * stretch; first < end; first += kInFlight * kWarpVec) {
      const auto group = [&](int i) { return first + i * kWarpVec + lane_index() * kVec; };
      Vector<float, kVec> loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (group(i) < end) loaded[i] = Vector<float, kVec>::load(values + group(i));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kWarpVec >= end) break;
        KeyVec keys;
#pragma unroll
        for (int j = 0; j < kVec; ++j) keys.key[j] = group(i) + j < end ? loaded[i].word(j) | 0x80000000 : 0;
        visit(group(i), keys);
      }
    }
  }
};

// The sum of a value that all of a warp's lanes have, over the warps before this one. It has a barrier.
WS_DEVICE uint32 sum_of_earlier_warps(uint32 value, uint32 (&values)[kWarps]) {
  if (lane_index() == 0) values[warp_index()] = value;
  sync_block();
  return warp_total(lane_index() < warp_index() ? values[lane_index()] : 0);
}

// The lowest key that is chosen, and how many of the groups that have it are.
struct Threshold {
  uint32 key, ties;
};

WS_DEVICE Threshold find_threshold(const Scores& scores) {
  __shared__ uint32 histogram[kBins], warp_counts[kWarps];
  __shared__ Threshold found;
  const auto own_bin = [](int i) { return kBins - 1 - (threadIdx.x * kThreadBins + i); };  // from the top down
#pragma unroll
  for (int i = 0; i < kThreadBins; ++i) histogram[own_bin(i)] = 0;
  sync_block();

  Threshold threshold{0x80000000, kTopGroups};
  uint32 known = 0x80000000;  // the bits of its key so far
#pragma unroll 1
  for (int shift = 20; shift >= 0; shift -= 10) {
    scores.each([&](int, const KeyVec& keys) {
#pragma unroll
      for (const uint32 key : keys.key) {
        if ((key & known) == threshold.key) atomic_add(&histogram[(key >> shift) % kBins], 1u);
      }
    });
    sync_block();

    uint32 counts[kThreadBins], own = 0;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) own += counts[i] = histogram[own_bin(i)], histogram[own_bin(i)] = 0;
    const uint32 running = warp_running_sum(own);
    uint32 above = sum_of_earlier_warps(shuffle(running, kWarp - 1), warp_counts) + running - own;
#pragma unroll
    for (int i = 0; i < kThreadBins; above += counts[i++]) {
      if (above < threshold.ties && threshold.ties <= above + counts[i])
        found = {threshold.key | own_bin(i) << shift, threshold.ties - above};
    }
    sync_block();
    threshold = found, known = ~0u << shift;
  }
  return threshold;
}

// It ends with a barrier.
WS_DEVICE void list_groups(const Scores& scores, Threshold threshold, int (&chosen)[kTopGroups]) {
  __shared__ uint32 warp_better[kWarps], warp_equal[kWarps];
  constexpr uint32 kEqual = 1 << 16;  // both counts of a warp's vectors fit in one word
  const auto count = [&](uint32 key) { return key > threshold.key ? 1 : key == threshold.key ? kEqual : 0; };
  const auto count_all = [&](const KeyVec& keys) {
    return count(keys.key[0]) + count(keys.key[1]) + count(keys.key[2]) + count(keys.key[3]);
  };

  uint32 better = 0, equal = 0;
  scores.each([&](int, const KeyVec& keys) { better += count_all(keys) % kEqual, equal += count_all(keys) / kEqual; });
  better = sum_of_earlier_warps(warp_total(better), warp_better);
  equal = sum_of_earlier_warps(warp_total(equal), warp_equal);

  scores.each([&](int group, const KeyVec& keys) {
    const uint32 running = warp_running_sum(count_all(keys)), total = shuffle(running, kWarp - 1);
    uint32 before = running - count_all(keys);
#pragma unroll
    for (int j = 0; j < kVec; before += count(keys.key[j++])) {
      const uint32 ties = equal + before / kEqual;
      if (keys.key[j] > threshold.key || (keys.key[j] == threshold.key && ties < threshold.ties))
        chosen[better + before % kEqual + ws::min(ties, threshold.ties)] = group + j;
    }
    better += total % kEqual, equal += total / kEqual;
  });
  sync_block();
}

struct Chosen {
  int *table, *lengths, *starts;
};

// `first_key` is 0 or 1.
extern "C" __global__ void __launch_bounds__(kThreads)
    top_groups(const float* all_scores, int stride, PagedRows batch, int first_row, int first_key, Chosen result) {
  __shared__ int chosen[kTopGroups];
  pdl_wait_and_launch();
  const int64 own = blockIdx.x;
  const int length = batch.length(first_row + own), groups = length / kGroupSize, rest = length % kGroupSize;
  const bool must_choose = groups > kTopGroups;
  if (must_choose) {
    const Scores scores{all_scores + own * stride, groups};
    list_groups(scores, find_threshold(scores), chosen);
  }

  const int whole = ws::min(groups, kTopGroups);
  const int* pages = batch.pages(first_row + own);
  for (int i = threadIdx.x; i <= kTopGroups; i += kThreads) {
    const int group = i >= whole ? groups : must_choose ? chosen[i] : i;
    result.table[own * (kTopGroups + 1) + i] = i < whole + (rest > 0) ? place_of(pages, group, kKvHeads) : 0;
  }
  if (threadIdx.x > 0) return;
  result.lengths[own] = whole * kGroupSize + rest;
  result.starts[own] = length == 0 || (must_choose && chosen[0] > 0) ? 0 : first_key;
}
