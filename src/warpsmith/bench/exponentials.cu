// Takes values through x -> 2^-x so many times, and does as little else as it can. A thread owns 16 independent chains,
// which covers the latencies and lets any number of sixteenths take the polynomial.
#include "half_exp2.cuh"
#include "ops/attention/prefill/exp2.cuh"

using namespace ws;

using Type = TYPE;                       // in which they are computed
constexpr int kSixteenths = SIXTEENTHS;  // in FP32
constexpr int kChains = 16;
using Chains = Vector<Type, kChains>;

template <class Element>
WS_DEVICE void advance(Vector<Element, kChains>& chains) {
#pragma unroll
  for (int i = 0; i < 4 * chains.kChunks; ++i) {
    uint32& word = chains.word(i);
    if constexpr (kSame<Element, float>) {
      word = as_bits(mixed_exp2<kSixteenths>(-as_float(word), i));
    } else {
      word = fast_exp2_pair<Element>(word ^ 0x80008000);
    }
  }
}

extern "C" __global__ void exponentials(const Chains* inputs, int steps, Chains* outputs) {
  pdl_wait_and_launch();
  const int64 thread = int64{blockIdx.x} * blockDim.x + threadIdx.x;
  Chains chains = inputs[thread];
#pragma unroll 8
  for (int step = 0; step < steps; ++step) advance(chains);
  outputs[thread] = chains;
}
