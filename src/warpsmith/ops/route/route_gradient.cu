// The logits' gradient, from that of the routing weights. The choice of experts has none. A warp owns a token, and a
// lane first one of its slots and then some of its logits.
#include "device.cuh"

using namespace ws;

using Logit = LOGIT;
constexpr int kWarps = WARPS, kExperts = EXPERTS, kTopK = TOP_K;
constexpr bool kSoftmax = SOFTMAX, kRenormalize = RENORMALIZE;
constexpr float kTiny = TINY;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    route_gradient(const float* d_weights, const Logit* logits, const int* ids, int tokens, float scale,
                   Logit* d_logits) {
  const int64 token = blockIdx.x * kWarps + warp_index();
  pdl_wait_and_launch();
  if (token >= tokens) return;
  logits += token * kExperts, d_logits += token * kExperts;
  const bool chosen = lane_index() < kTopK;
  const int id = chosen ? ids[token * kTopK + lane_index()] : -1;
  const float logit = chosen ? to_float(logits[id]) : -infinity();
  const auto each_logit = [&](auto use) {
    for (int expert = lane_index(); expert < kExperts; expert += kWarp) use(to_float(logits[expert]));
  };

  // A weight is scale * score / total, and a softmax over all the experts lets each of them into that total.
  constexpr bool kOverAll = kSoftmax && !kRenormalize;
  float max_logit = logit, total = 0.0f;
  if constexpr (kOverAll) each_logit([&](float other) { max_logit = fmaxf(max_logit, other); });
  max_logit = warp_max(max_logit);
  const float score = kSoftmax ? fast_exp(logit - max_logit) : sigmoid(logit);
  if constexpr (kOverAll) each_logit([&](float other) { total += fast_exp(other - max_logit); });
  total = kOverAll ? warp_sum(total) : kRenormalize ? warp_sum(score) + kTiny : 1.0f;

  const float share = score / total,
              d_log_weight = chosen ? scale * d_weights[token * kTopK + lane_index()] * share : 0.0f;
  const float d_log_total = kSoftmax || kRenormalize ? warp_sum(d_log_weight) : 0.0f;
  const float d_chosen =
      kOverAll ? d_log_weight : (d_log_weight - share * d_log_total) * (kSoftmax ? 1.0f : sigmoid(-logit));

  for (int expert = lane_index(); expert - lane_index() < kExperts; expert += kWarp) {
    float value = 0.0f;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const float theirs = shuffle(d_chosen, slot);
      if (shuffle(id, slot) == expert) value = theirs;
    }
    if (expert >= kExperts) continue;
    if constexpr (kOverAll) value -= fast_exp(to_float(logits[expert]) - max_logit) / total * d_log_total;
    d_logits[expert] = from_float<Logit>(value);
  }
}
