// Router logits to expert ids and weights. A warp owns a token; lane s writes slot s.
#include "ops/route/choose.cuh"

using namespace routing;

constexpr int kWarps = WARPS;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    route(const Logit* logits, const float* bias, int64 tokens, int* ids, float* weights) {
  const int64 token = int64{blockIdx.x} * kWarps + warp_index();
  pdl_wait_and_launch();
  if (token >= tokens) return;

  const Token scores{logits + token * kExperts, bias};
  const int expert = scores.choose();
  const float weight = scores.weigh(expert);
  if (lane_index() < kTopK) {
    ids[token * kTopK + lane_index()] = expert;
    weights[token * kTopK + lane_index()] = weight;
  }
}
