// Top-k routing of one token by one warp, without a sort: k rounds of "take the best that is left".
#pragma once

#include "device.cuh"

namespace routing {

using namespace ws;

enum class Scoring { softmax, sigmoid };
enum class GroupScore { top2, max };

using Logit = LOGIT;
constexpr int kExperts = EXPERTS, kTopK = TOP_K;
constexpr Scoring kScoring = Scoring::SCORING;
constexpr bool kRenormalize = RENORMALIZE;  // the chosen weights sum to 1, before kScale
constexpr bool kBiased = BIASED;            // a bias moves the choice, and not the weights
constexpr int kGroups = GROUPS;             // experts come in this many consecutive groups,
constexpr int kTopGroups = TOP_GROUPS;      // and only this many of them are eligible
constexpr GroupScore kGroupScore = GroupScore::GROUP_SCORE;
constexpr float kScale = ROUTED_SCALE;
constexpr bool kExpertsScaled = EXPERTS_SCALED;  // in place of a bias, each expert has a scale on its weight
static_assert(!(kBiased && kExpertsScaled));

constexpr int kPerLane = (kExperts + kWarp - 1) / kWarp;

WS_DEVICE int lane_expert(int i) { return i * kWarp + lane_index(); }

struct Best {
  int index;
  uint32 key;
};

// Removes the warp's largest key. Ties go to the lowest index.
template <int kCount>
WS_DEVICE Best take_best(uint32 (&keys)[kCount]) {
  uint32 best = keys[0];
  int index = lane_expert(0);
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    if (keys[i] > best) best = keys[i], index = lane_expert(i);
  }
  const uint32 key = warp_max(best);
  index = ~warp_max(best == key ? ~static_cast<uint32>(index) : 0u);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane_expert(i) == index) keys[i] = 0;
  }
  return {index, key};
}

// Removes the keys of all but the best groups.
WS_DEVICE void keep_best_groups(const float (&scores)[kPerLane], uint32 (&keys)[kPerLane]) {
  constexpr int kGroupSize = kExperts / kGroups;
  uint32 group_key[1] = {};  // lane g holds group g
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    uint32 members[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) members[i] = lane_expert(i) / kGroupSize == group ? sort_key(scores[i]) : 0;
    float score = from_sort_key(take_best(members).key);
    if (kGroupScore == GroupScore::top2 && kGroupSize > 1) score += from_sort_key(take_best(members).key);
    if (lane_index() == group) group_key[0] = sort_key(score);
  }
  uint32 kept = 0;
  for (int i = 0; i < kTopGroups; ++i) kept |= 1u << take_best(group_key).index;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (lane_expert(i) < kExperts && !(kept >> lane_expert(i) / kGroupSize & 1)) keys[i] = 0;
  }
}

// A token's scores. They are worked out only where the rule needs them: the plain one ranks logits.
struct Token {
  const Logit* logits;
  const float* bias;
  float factor = 1.0f;  // on every logit

  // Lane s gets the expert of slot s.
  WS_DEVICE int choose() const {
    uint32 keys[kPerLane];
    rank(keys);
    int chosen = 0;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const int expert = take_best(keys).index;
      if (lane_index() == slot) chosen = expert;
    }
    return chosen;
  }

  // The expert of one slot, for all lanes, in a third of the time. It steps down the distinct keys and removes none:
  // once the last key is subtracted, those below it wrap around to be the largest. Only ties need `take_best`.
  WS_DEVICE int choose(int slot) const {
    uint32 keys[kPerLane], last = 0;
    rank(keys);
#pragma unroll 1
    for (int round = 0; round <= slot; ++round) {
      uint32 nearest = 0;
#pragma unroll
      for (const uint32 key : keys) nearest = ws::max(nearest, key - last);
      last += warp_max(nearest);
    }
    uint32 reached = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) reached += keys[i] >= last, expert = keys[i] == last ? lane_expert(i) : expert;
    expert = warp_max(expert);
    if (warp_total(reached) == slot + 1) return expert;
#pragma unroll 1
    for (int round = 0; round <= slot; ++round) expert = take_best(keys).index;
    return expert;
  }

  // The weight of the expert that `choose` gave this lane. It is NaN if any expert's logit or bias is, since the
  // choice then means nothing.
  WS_DEVICE float weigh(int chosen) const {
    const bool counts = lane_index() < kTopK;
    const float chosen_logit = counts ? logit(chosen) : -infinity();
    const float scale = has_nan() ? as_float(0x7fffffff) : kExpertsScaled ? kScale * bias[chosen] : kScale;
    if constexpr (!kRenormalize) return scale * score(chosen_logit, over_all());
    constexpr float kTiny = 1e-20f;  // DeepSeek's guard against sigmoids that are all zero
    const float share =
        kScoring == Scoring::softmax ? fast_exp(chosen_logit - warp_max(chosen_logit)) : sigmoid(chosen_logit);
    return scale * share * fast_reciprocal(warp_sum(counts ? share : 0.0f) + kTiny);
  }

 private:
  struct Softmax {
    float max_logit, inverse_sum;
  };

  // Keys that sort as the experts are preferred. That of one which is not eligible is 0.
  WS_DEVICE void rank(uint32 (&keys)[kPerLane]) const {
    constexpr bool kScored = kBiased || kTopGroups < kGroups;
    const Softmax softmax = kScored ? over_all() : Softmax{};
    float scores[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int expert = ws::min(lane_expert(i), kExperts - 1);
      scores[i] = score(logit(expert), softmax) + (kBiased ? bias[expert] : 0.0f);
      keys[i] = lane_expert(i) < kExperts ? sort_key(kBiased ? scores[i] : logit(expert)) : 0;
    }
    if constexpr (kTopGroups < kGroups) keep_best_groups(scores, keys);
  }

  WS_DEVICE bool has_nan() const {
    uint32 found = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int expert = ws::min(lane_expert(i), kExperts - 1);
      const float value = logit(expert) + (kBiased ? bias[expert] : 0.0f);
      found |= value != value;
    }
    return warp_max(found);
  }

  WS_DEVICE float logit(int expert) const { return factor * to_float(logits[expert]); }

  WS_DEVICE static float score(float logit, const Softmax& softmax) {
    return kScoring == Scoring::softmax ? fast_exp(logit - softmax.max_logit) * softmax.inverse_sum : sigmoid(logit);
  }

  WS_DEVICE Softmax over_all() const {
    if constexpr (kScoring != Scoring::softmax) return {};
    float max_logit = -infinity(), sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) max_logit = fmaxf(max_logit, logit(ws::min(lane_expert(i), kExperts - 1)));
    max_logit = warp_max(max_logit);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      sum += lane_expert(i) < kExperts ? fast_exp(logit(lane_expert(i)) - max_logit) : 0.0f;
    return {max_logit, fast_reciprocal(warp_sum(sum))};
  }
};

}  // namespace routing
