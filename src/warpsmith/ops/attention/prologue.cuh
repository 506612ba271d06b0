// What happens to one head of the QKV projection before attention: norm, clip, RoPE.
//
// A group of lanes owns the head, and a lane owns whole RoPE pairs, so only the norm crosses lanes. Values
// that do not turn are paired too, with an angle of zero. All that the layer fixes is loaded apart from the
// projection, so that it can be on its way before the projection exists.
#pragma once

#include "cache.cuh"

namespace ws {

constexpr int kRotated = ROTATED;           // the leading values of a head that RoPE turns
constexpr bool kInterleaved = INTERLEAVED;  // its pairs are neighbours, not halves
constexpr int kQueryNorm = QUERY_NORM;      // the values under one norm: none, a head, or all heads
constexpr int kKeyNorm = KEY_NORM;
constexpr int kValueNorm = VALUE_NORM;  // none or a head, and it has no gains
constexpr float kQueryEpsilon = QUERY_EPSILON;
constexpr float kKeyEpsilon = KEY_EPSILON;
constexpr float kValueEpsilon = VALUE_EPSILON;
constexpr float kClip = CLIP;                       // 0 for none
constexpr bool kGated = GATED;                      // in the projection, a gate follows each query
constexpr bool kValuesFromKeys = VALUES_FROM_KEYS;  // and there are no values

// A token has its query heads, then its key heads, then its value heads.
constexpr int kFirstKey = kQueryHeads;
constexpr int kFirstValue = kFirstKey + kCacheHeads;
constexpr int kAllHeads = kFirstValue + kCacheHeads;
constexpr int kProjectedHeads = kAllHeads + kGated * kQueryHeads - kValuesFromKeys * kCacheHeads;

// Where one of them lies in the projection.
WS_DEVICE int projected(int head) {
  if (kValuesFromKeys && head >= kFirstValue) head -= kCacheHeads;
  return kGated ? head + ws::min(head, kQueryHeads) : head;
}

// Where a head's row for `position` lies in a cache of [pages, kCacheHeads, kPageTokens, kWidth].
WS_DEVICE int64 cache_offset(int64 page, int cache_head, int position) {
  return ((page * kCacheHeads + cache_head) * kPageTokens + position % kPageTokens) * kWidth;
}

// Whole warps make each call together. Each aligned group of `kLanes` may hold a different head.
template <int kLanes>
class Prologue {
 public:
  WS_DEVICE Prologue(PrologueTables tables, int head, int position) : head_(head) {
    const int offset = head * kWidth - norm_head() * kWidth;
    const float* gains = is_query() ? tables.query_gain : tables.key_gain;
    const Pair* turns = tables.rope + int64{position} * (kRotated / 2);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      gain_[i] = {1.0f, 1.0f};
      turn_[i] = {1.0f, 0.0f};
      if (norm_span() > 0 && !normed_value() && owns(i)) gain_[i] = {gains[offset + low(i)], gains[offset + high(i)]};
      if (head < kFirstValue && pair(i) < kRotated / 2) turn_[i] = turns[pair(i)];
    }
  }

  // `projection` is the token's row of kProjectedHeads heads.
  WS_DEVICE void run(const Element* projection) {
    const Element* head = projection + projected(head_) * kWidth;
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

  // Divided by `scale`.
  template <class Type>
  WS_DEVICE void store(Type* head, float scale) const {
    store(head, scale, [](int column) { return column; });
  }

  template <class Type, class Place>
  WS_DEVICE void store(Type* head, float scale, Place place) const {
    const float factor = kSame<Type, e4m3> ? fast_reciprocal(scale) : 1.0f;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!owns(i)) continue;
      head[place(low(i))] = rounded<Type>(value_[i].low * factor);
      head[place(high(i))] = rounded<Type>(value_[i].high * factor);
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

  // Compared, not fminf, so that NaN stays NaN.
  WS_DEVICE static float clip(float x) { return kClip == 0 ? x : x > kClip ? kClip : x < -kClip ? -kClip : x; }

  // The run of the projection that is normalised together with this head.
  WS_DEVICE bool is_query() const { return head_ < kFirstKey; }
  WS_DEVICE bool normed_value() const { return kValueNorm > 0 && head_ >= kFirstValue; }
  WS_DEVICE int norm_span() const { return is_query() ? kQueryNorm : head_ < kFirstValue ? kKeyNorm : kValueNorm; }
  WS_DEVICE int norm_head() const { return norm_span() <= kWidth ? head_ : is_query() ? 0 : kFirstKey; }

  WS_DEVICE float norm_scale(const Element* projection) const {
    if constexpr (kQueryNorm == 0 && kKeyNorm == 0 && kValueNorm == 0) {
      return 1.0f;
    } else {
      const float sum = warp_sum<kLanes>(norm_span() > kWidth ? wide_squares(projection) : own_squares());
      if (normed_value()) return fast_rsqrt(sum * (1.0f / kWidth) + kValueEpsilon);
      const float mean = sum * (is_query() ? 1.0f / ws::max(kQueryNorm, 1) : 1.0f / ws::max(kKeyNorm, 1));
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
    constexpr int kRun = sizeof(uint128) / sizeof(Element);
    float sum = 0.0f;
#pragma unroll 8
    for (int first = 0; first < ws::max(kQueryNorm, kKeyNorm); first += kLanes * kRun) {
      const int at = first + member() * kRun;
      Vector<Element, kRun> run{};
      const int gates = kGated && is_query() ? at / kWidth * kWidth : 0;
      const int start = kWidth * projected(norm_head()) + gates;
      if (at < norm_span()) run = Vector<Element, kRun>::load(projection + start + at);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += run[i] * run[i];
    }
    return sum;
  }

  int head_;
  Pair gain_[kPairs], turn_[kPairs], value_[kPairs];
};

}  // namespace ws
