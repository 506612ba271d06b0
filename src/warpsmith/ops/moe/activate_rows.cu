// The step between a lone expert's two linear layers: y[token][i] = weight * activate(gate_i, up_i).
//
// A row of `sums` has the gates and then the ups. If the expert has a router, its logit comes last, and the weight is
// that one's sigmoid.
#include "ops/moe/common.cuh"

constexpr int kThreads = THREADS, kWidth = WIDTH;  // of a row of `sums`

extern "C" __global__ void __launch_bounds__(kThreads)
    activate_rows(const float* sums, Bias<Element> gate_bias, Bias<Element> up_bias, float alpha, float limit,
                  Element* y) {
  const int token = blockIdx.y, i = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait_and_launch();
  if (i >= kIntermediate) return;

  const float* row = sums + token * kWidth;
  const float weight = kWidth > 2 * kIntermediate ? sigmoid(row[2 * kIntermediate]) : 1.0f;
  const float gate = row[i] + gate_bias.at(0, i), up = row[kIntermediate + i] + up_bias.at(0, i);
  y[token * kIntermediate + i] = from_float<Element>(weight * activate<Activation::ACTIVATION>(gate, up, alpha, limit));
}
