// The logits' gradient, from that of the routing weights. The choice of experts has none. A warp owns a token, and a
// lane first one of its slots and then some of its logits.
#include "device.cuh"

using namespace ws;

using Logit = LOGIT;
constexpr int kWarps = WARPS, kExperts = EXPERTS, kTopK = TOP_K;
constexpr bool kSoftmax = SOFTMAX, kRenormalize = RENORMALIZE;
constexpr float kTiny = TINY;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    route_gradient(const float* of_weights, const Logit* logits, const int* ids, int tokens, float scale,
                   Logit* of_logits) {
  const int64 token = blockIdx.x * kWarps + warp_index();
  pdl_wait_and_launch();
  if (token >= tokens) return;
  logits += token * kExperts, of_logits += token * kExperts;
  const bool chosen = lane_index() < kTopK;
  const int id = chosen ? ids[token * kTopK + lane_index()] : -1;
  const float logit = chosen ? to_float(logits[id]) : -infinity();
  const auto each_logit = [&](auto use) {
    for (int expert = lane_index(); expert < kExperts; expert += kWarp) use(to_float(logits[expert]));
  };

  // A weight is scale * score / total, and a softmax over all the experts lets each of them into that total.
  constexpr bool kOverAll = kSoftmax && !kRenormalize;
  float top = logit, total = 0.0f;
  if constexpr (kOverAll) each_logit([&](float other) { top = fmaxf(top, other); });
  top = warp_max(top);
  const float score = kSoftmax ? fast_exp(logit - top) : sigmoid(logit);
  if constexpr (kOverAll) each_logit([&](float other) { total += fast_exp(other - top); });
  total = kOverAll ? warp_sum(total) : kRenormalize ? warp_sum(score) + kTiny : 1.0f;

  const float share = score / total, pull = chosen ? scale * of_weights[token * kTopK + lane_index()] * share : 0.0f;
  const float pull_on_total = kSoftmax || kRenormalize ? warp_sum(pull) : 0.0f;
  const float own = kOverAll ? pull : (pull - share * pull_on_total) * (kSoftmax ? 1.0f : sigmoid(-logit));

  for (int expert = lane_index(); expert - lane_index() < kExperts; expert += kWarp) {
    float value = 0.0f;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const float theirs = shuffle(own, slot);
      if (shuffle(id, slot) == expert) value = theirs;
    }
    if (expert >= kExperts) continue;
    if constexpr (kOverAll) value -= fast_exp(to_float(logits[expert]) - top) / total * pull_on_total;
    of_logits[expert] = from_float<Logit>(value);
  }
}
