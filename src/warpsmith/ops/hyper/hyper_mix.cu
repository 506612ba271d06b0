// For many tokens, what follows a hyper-connection's two linear layers: x = mean over the streams of sigmoid(logits) *
// n, and the gates of the block's output. A thread owns eight columns of one token.
#include "ops/hyper/hyper.cuh"

using namespace ws;

constexpr int kThreads = 256, kVec = 8;
using Vec = Vector<Element, kVec>;

extern "C" __global__ void __launch_bounds__(kThreads)
    hyper_mix(const Element* logits, const Element* normed, const float* sums, Element* x, float* gates) {
  pdl_wait_and_launch();
  const int64 token = blockIdx.x;
  const int thread = blockIdx.y * kThreads + threadIdx.x, column = thread * kVec;
  if (kInjects && thread < kStreams)
    gates[token * kStreams + thread] = output_gate(sums + token * kStreams * kStreams + thread, kStreams);
  if (column >= kHidden) return;

  float mean[kVec] = {};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const int64 at = (token * kStreams + stream) * kHidden + column;
    const Vec logit = Vec::load(logits + at), n = Vec::load(normed + at);
#pragma unroll
    for (int i = 0; i < kVec; ++i) mean[i] = fmaf(sigmoid(logit[i]), n[i] * (1.0f / kStreams), mean[i]);
  }
  Vec::of(mean).store(x + token * kHidden + column);
}
