// The prologue of attention, for one head of the QKV projection: RMS norm, clip and RoPE.
//
// A group of lanes owns the head, and a lane owns whole RoPE pairs, so only the norm crosses lanes. Columns that RoPE
// leaves alone are paired too, with an angle of zero. The layer's tables are loaded apart from the projection, so that
// they can be in flight before the PDL wait.
#pragma once

#include "kv_cache.cuh"

namespace ws {

constexpr int kRopeDim = ROPE_DIM;          // the leading columns of a head that RoPE rotates
constexpr bool kInterleaved = INTERLEAVED;  // its pairs are neighbours, not halves
constexpr int kQueryNorm = QUERY_NORM;      // the columns under one norm: none, a head, or all heads
constexpr int kKeyNorm = KEY_NORM;
constexpr int kValueNorm = VALUE_NORM;  // none or a head, and this norm has no weight
constexpr float kQueryEpsilon = QUERY_EPSILON;
constexpr float kKeyEpsilon = KEY_EPSILON;
constexpr float kValueEpsilon = VALUE_EPSILON;
constexpr float kClip = CLIP;                       // 0 for none
constexpr bool kGated = GATED;                      // in the projection, a gate follows each query
constexpr bool kValuesFromKeys = VALUES_FROM_KEYS;  // the projection has no values: they start as copies of the keys

// A token has its query heads, then its key heads, then its value heads.
constexpr int kFirstKey = kQueryHeads;
constexpr int kFirstValue = kFirstKey + kKvHeads;
constexpr int kAllHeads = kFirstValue + kKvHeads;
constexpr int kProjectedHeads = kAllHeads + kGated * kQueryHeads - kValuesFromKeys * kKvHeads;

// A layer's RoPE table and QK norm weights.
struct PrologueTables {
  const Pair* rope;  // [context, kRopeDim / 2] of (cosine, sine)
  const float* query_weight;
  const float* key_weight;
};

// The place of a head in the projection.
WS_DEVICE int projected(int head) {
  if (kValuesFromKeys && head >= kFirstValue) head -= kKvHeads;
  return kGated ? head + ws::min(head, kQueryHeads) : head;
}

// Where a head's row for `position` lies in a cache of [pages, kKvHeads, kPageSize, kHeadDim].
WS_DEVICE int64 cache_offset(int64 page, int kv_head, int position) {
  return ((page * kKvHeads + kv_head) * kPageSize + position % kPageSize) * kHeadDim;
}

// Whole warps make each call together. Each aligned group of `kLanes` may hold a different head.
template <int kLanes>
class Prologue {
 public:
  WS_DEVICE Prologue(PrologueTables tables, int head, int position) : head_(head) {
    const int offset = head * kHeadDim - norm_head() * kHeadDim;
    const float* weights = is_query() ? tables.query_weight : tables.key_weight;
    const Pair* angles = tables.rope + int64{position} * (kRopeDim / 2);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      weight_[i] = {1.0f, 1.0f};
      angle_[i] = {1.0f, 0.0f};
      if (norm_span() > 0 && !normed_value() && owns(i))
        weight_[i] = {weights[offset + low(i)], weights[offset + high(i)]};
      if (head < kFirstValue && pair(i) < kRopeDim / 2) angle_[i] = angles[pair(i)];
    }
  }

  // `projection` is the token's row of kProjectedHeads heads.
  WS_DEVICE void run(const Element* projection) {
    const Element* head = projection + projected(head_) * kHeadDim;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      value_[i] = owns(i) ? Pair{to_float(head[low(i)]), to_float(head[high(i)])} : Pair{};
    }
    const float scale = norm_scale(projection);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float x = clip(value_[i].low * scale * weight_[i].low);
      const float y = clip(value_[i].high * scale * weight_[i].high);
      const auto [cosine, sine] = angle_[i];
      value_[i] = {x * cosine - y * sine, y * cosine + x * sine};
    }
  }

  // Stores the head. In FP8 it is first divided by `scale`.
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
  static constexpr int kPairs = ceil_div(kHeadDim / 2, kLanes);

  WS_DEVICE static int member() { return lane_index() % kLanes; }
  WS_DEVICE static int pair(int i) { return i * kLanes + member(); }
  WS_DEVICE static bool owns(int i) { return pair(i) < kHeadDim / 2; }
  WS_DEVICE static bool neighbours(int i) { return kInterleaved || pair(i) >= kRopeDim / 2; }
  WS_DEVICE static int low(int i) { return neighbours(i) ? 2 * pair(i) : pair(i); }
  WS_DEVICE static int high(int i) { return low(i) + (neighbours(i) ? 1 : kRopeDim / 2); }

  // Compared, not fminf, so that NaN stays NaN.
  WS_DEVICE static float clip(float x) { return kClip == 0 ? x : x > kClip ? kClip : x < -kClip ? -kClip : x; }

  // The norm of this head spans `norm_span()` columns, from the start of `norm_head()`.
  WS_DEVICE bool is_query() const { return head_ < kFirstKey; }
  WS_DEVICE bool normed_value() const { return kValueNorm > 0 && head_ >= kFirstValue; }
  WS_DEVICE int norm_span() const { return is_query() ? kQueryNorm : head_ < kFirstValue ? kKeyNorm : kValueNorm; }
  WS_DEVICE int norm_head() const { return norm_span() <= kHeadDim ? head_ : is_query() ? 0 : kFirstKey; }

  WS_DEVICE float norm_scale(const Element* projection) const {
    if constexpr (kQueryNorm == 0 && kKeyNorm == 0 && kValueNorm == 0) {
      return 1.0f;
    } else {
      const float sum = warp_sum<kLanes>(norm_span() > kHeadDim ? wide_squares(projection) : head_squares());
      if (normed_value()) return fast_rsqrt(sum * (1.0f / kHeadDim) + kValueEpsilon);
      const float mean = sum * (is_query() ? 1.0f / ws::max(kQueryNorm, 1) : 1.0f / ws::max(kKeyNorm, 1));
      return norm_span() > 0 ? fast_rsqrt(mean + (is_query() ? kQueryEpsilon : kKeyEpsilon)) : 1.0f;
    }
  }

  WS_DEVICE float head_squares() const {
    float sum = 0.0f;
#pragma unroll
    for (const Pair& value : value_) sum += value.low * value.low + value.high * value.high;
    return sum;
  }

  // For a norm over all heads, each head sums all of the squares itself, which is cheaper than a barrier.
  WS_DEVICE float wide_squares(const Element* projection) const {
    constexpr int kVecValues = sizeof(uint128) / sizeof(Element);
    float sum = 0.0f;
#pragma unroll 8
    for (int first = 0; first < ws::max(kQueryNorm, kKeyNorm); first += kLanes * kVecValues) {
      const int at = first + member() * kVecValues;
      Vector<Element, kVecValues> vec{};
      const int gates = kGated && is_query() ? at / kHeadDim * kHeadDim : 0;
      const int start = kHeadDim * projected(norm_head()) + gates;
      if (at < norm_span()) vec = Vector<Element, kVecValues>::load(projection + start + at);
#pragma unroll
      for (int i = 0; i < kVecValues; ++i) sum += vec[i] * vec[i];
    }
    return sum;
  }

  int head_;
  Pair weight_[kPairs], angle_[kPairs], value_[kPairs];
};

}  // namespace ws
