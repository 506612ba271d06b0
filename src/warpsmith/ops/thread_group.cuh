// A group of lanes that share a reduction: part of a warp, a warp, or several warps.
#pragma once

#include "device.cuh"

namespace ws {

// A thread's place in a block of `kThreads`, cut into groups of `kSize`.
template <int kThreads, int kSize>
struct ThreadGroup {
  static constexpr int kLanes = kSize;
  static constexpr int kPerBlock = kThreads / kLanes;

  WS_DEVICE static int index() { return threadIdx.x / kLanes; }
  WS_DEVICE static int lane() { return threadIdx.x % kLanes; }

  // The group's lane i gets its sum of values[i], and so does lane i of each further warp.
  template <int kCount>
  WS_DEVICE static float sum(const float (&values)[kCount]) {
    static_assert(kCount <= kWithinWarp);
    float total = fold<1>(values);
    if constexpr (kLanes > kWarp) {
      constexpr int kGroupWarps = kLanes / kWarp;
      __shared__ float partial[kThreads / kWarp][kWarp];
      partial[warp_index()][lane_index()] = total;
      sync_block();
      total = 0.0f;
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) total += partial[index() * kGroupWarps + warp][lane_index()];
    }
    return total;
  }

 private:
  static constexpr int kWithinWarp = kLanes < kWarp ? kLanes : kWarp;

  // A butterfly in which partners swap halves: about kCount shuffles, where a sum each would take 5 kCount.
  template <int kMask, int kCount>
  WS_DEVICE static float fold(const float (&values)[kCount]) {
    if constexpr (kMask == kWithinWarp) {
      return values[0];
    } else {
      float kept[(kCount + 1) / 2];
      const bool odd = lane_index() & kMask;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float first = values[i], second = values[ws::min(i + 1, kCount - 1)];
        kept[i / 2] = (odd ? second : first) + shuffle_xor(odd ? first : second, kMask);
      }
      return fold<2 * kMask>(kept);
    }
  }
};

}  // namespace ws
