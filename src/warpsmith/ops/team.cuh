// Warps that share a sum.
#pragma once

#include "device.cuh"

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

}  // namespace ws
