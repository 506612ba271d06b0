// What happens to one head of the QKV projection before attention: norm, clip, RoPE.
//
// A group of lanes owns the head, and a lane owns whole RoPE pairs, so only the norm crosses lanes. Values
// that do not turn are paired too, with an angle of zero. All that the layer fixes is loaded apart from the
// projection, so that it can be on its way before the projection exists.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;
constexpr int kQueryHeads = QUERY_HEADS;
constexpr int kCacheHeads = CACHE_HEADS;  // of keys, and as many of values
constexpr int kWidth = WIDTH;
constexpr int kPageTokens = PAGE_TOKENS;
constexpr int kRotated = ROTATED;           // the leading values of a head that RoPE turns
constexpr bool kInterleaved = INTERLEAVED;  // its pairs are neighbours, not halves
constexpr int kQueryNorm = QUERY_NORM;      // the values under one norm: none, a head, or all heads
constexpr int kKeyNorm = KEY_NORM;
constexpr float kQueryEpsilon = QUERY_EPSILON;
constexpr float kKeyEpsilon = KEY_EPSILON;
constexpr float kClip = CLIP;  // 0 for none

// A token's projection is its query heads, then its key heads, then its value heads.
constexpr int kFirstKey = kQueryHeads;
constexpr int kFirstValue = kFirstKey + kCacheHeads;
constexpr int kAllHeads = kFirstValue + kCacheHeads;

// Where a head's row for `position` lies in a cache of [pages, kCacheHeads, kPageTokens, kWidth].
WS_DEVICE int64 cache_offset(int64 page, int cache_head, int position) {
  return ((page * kCacheHeads + cache_head) * kPageTokens + position % kPageTokens) * kWidth;
}

struct PrologueTables {
  const Pair* rope;  // [context, kRotated / 2] of (cosine, sine)
  const float* query_gain;
  const float* key_gain;
};

// Whole warps make each call together. Each aligned group of `kLanes` may hold a different head.
template <int kLanes>
class Prologue {
 public:
  WS_DEVICE Prologue(PrologueTables tables, int head, int position) : head_(head) {
    const int offset = head * kWidth - norm_start();
    const float* gains = is_query() ? tables.query_gain : tables.key_gain;
    const Pair* turns = tables.rope + int64{position} * (kRotated / 2);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      gain_[i] = {1.0f, 1.0f};
      turn_[i] = {1.0f, 0.0f};
      if (norm_span() > 0 && owns(i)) gain_[i] = {gains[offset + low(i)], gains[offset + high(i)]};
      if (head < kFirstValue && pair(i) < kRotated / 2) turn_[i] = turns[pair(i)];
    }
  }

  // `projection` is the token's row of kAllHeads heads.
  WS_DEVICE void run(const Element* projection) {
    const Element* head = projection + head_ * kWidth;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      value_[i] = owns(i) ? Pair{to_float(head[low(i)]), to_float(head[high(i)])} : Pair{};
    }
    const float scale = norm_scale(projection);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float x = clip(value_[i].low * scale * gain_[i].low);
      const float y = clip(value_[i].high * scale * gain_[i].high);
      const auto [cosine, sine] = turn_[i];
      value_[i] = {x * cosine - y * sine, y * cosine + x * sine};
    }
  }

  WS_DEVICE void store(Element* head) const {
    store(head, [](int column) { return column; });
  }

  template <class Place>
  WS_DEVICE void store(Element* head, Place place) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!owns(i)) continue;
      head[place(low(i))] = from_float<Element>(value_[i].low);
      head[place(high(i))] = from_float<Element>(value_[i].high);
    }
  }

 private:
  static constexpr int kPairs = ceil_div(kWidth / 2, kLanes);

  WS_DEVICE static int member() { return lane_index() % kLanes; }
  WS_DEVICE static int pair(int i) { return i * kLanes + member(); }
  WS_DEVICE static bool owns(int i) { return pair(i) < kWidth / 2; }
  WS_DEVICE static bool neighbours(int i) { return kInterleaved || pair(i) >= kRotated / 2; }
  WS_DEVICE static int low(int i) { return neighbours(i) ? 2 * pair(i) : pair(i); }
  WS_DEVICE static int high(int i) { return low(i) + (neighbours(i) ? 1 : kRotated / 2); }

  WS_DEVICE static float clip(float x) { return kClip > 0 ? fminf(fmaxf(x, -kClip), kClip) : x; }

  // The run of the projection that is normalised together with this head.
  WS_DEVICE bool is_query() const { return head_ < kFirstKey; }
  WS_DEVICE int norm_span() const { return is_query() ? kQueryNorm : head_ < kFirstValue ? kKeyNorm : 0; }
  WS_DEVICE int norm_start() const { return kWidth * (norm_span() <= kWidth ? head_ : is_query() ? 0 : kFirstKey); }

  WS_DEVICE float norm_scale(const Element* projection) const {
    if constexpr (kQueryNorm == 0 && kKeyNorm == 0) {
      return 1.0f;
    } else {
      const float sum = warp_sum<kLanes>(norm_span() > kWidth ? wide_squares(projection) : own_squares());
      const float mean = sum * (is_query() ? 1.0f / larger(kQueryNorm, 1) : 1.0f / larger(kKeyNorm, 1));
      return norm_span() > 0 ? fast_rsqrt(mean + (is_query() ? kQueryEpsilon : kKeyEpsilon)) : 1.0f;
    }
  }

  WS_DEVICE float own_squares() const {
    float sum = 0.0f;
#pragma unroll
    for (const Pair& value : value_) sum += value.low * value.low + value.high * value.high;
    return sum;
  }

  // Each head sums a wide norm's squares for itself, which is cheaper than a barrier.
  WS_DEVICE float wide_squares(const Element* projection) const {
    constexpr int kRun = sizeof(Words) / sizeof(Element);
    float sum = 0.0f;
#pragma unroll 8
    for (int first = 0; first < larger(kQueryNorm, kKeyNorm); first += kLanes * kRun) {
      const int at = first + member() * kRun;
      Vector<Element, kRun> run{};
      if (at < norm_span()) run = Vector<Element, kRun>::load(projection + norm_start() + at);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += run[i] * run[i];
    }
    return sum;
  }

  int head_;
  Pair gain_[kPairs], turn_[kPairs], value_[kPairs];
};

}  // namespace ws
