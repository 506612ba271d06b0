// What the kernels of a hyper-connection share: its sizes, and the prologue that sums and normalises a stream.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;
constexpr int kStreams = STREAMS, kHidden = HIDDEN, kRank = RANK;
constexpr bool kInjects = INJECTS;
constexpr float kEpsilon = EPSILON;

// The streams are values + gates * update, and the prologue writes that to `summed`. With no update they are `values`.
struct Streams {
  const float* values;  // [tokens, kStreams, kHidden]
  const float* update;  // [tokens, kHidden], or null
  const float* gates;   // [tokens, kStreams]
  float* summed;
};

// Each stream gives its part of a product with all of them. `parts` are those, `stride` apart.
WS_DEVICE float output_gate(const float* parts, int stride) {
  float sum = 0.0f;
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) sum += parts[stream * stride];
  return 2.0f * sigmoid(sum * (1.0f / kStreams));
}

// Four columns as 16-bit floats.
struct alignas(8) Quad {
  uint32 word[2];

  WS_DEVICE static Quad of(const float (&x)[4]) { return {{pack<Element>(x[0], x[1]), pack<Element>(x[2], x[3])}}; }
  WS_DEVICE static Quad load(const Element* address) { return *reinterpret_cast<const Quad*>(address); }
  WS_DEVICE void store(Element* address) const { *reinterpret_cast<Quad*>(address) = *this; }
  WS_DEVICE float operator[](int i) const {
    const Pair pair = unpack<Element>(word[i / 2]);
    return i % 2 ? pair.high : pair.low;
  }
};

// One stream of `kTokens` tokens, in the registers of a block. Construct it before `pdl_wait_and_launch`.
template <int kTokens>
class NormedStream {
 public:
  static constexpr int kThreads = 256, kWarps = kThreads / kWarp;

  WS_DEVICE NormedStream(const float* norm_weight, int stream) : stream_(stream) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) weight_[step] = load(norm_weight + stream * kHidden, step);
  }

  // Calls `meanwhile()` once the loads are issued, and then `use(token, column, quad)` with this thread's normalised
  // columns. `token` counts from `first_token`, and those past the last repeat it. A block that `stores` writes the
  // stream's sum, and its norm to `normed`.
  template <class Meanwhile, class Use>
  WS_DEVICE void run(const Streams& streams, int first_token, int tokens, bool stores, Element* normed,
                     Meanwhile meanwhile, Use use) {
    __shared__ float squares[kTokens][kWarps];
    const auto token_of = [&](int t) -> int64 { return ws::min(first_token + t, tokens - 1); };
    const auto row_of = [&](int t) { return token_of(t) * kStreams + stream_; };
    float x[kTokens][kSteps][kVec];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float gate = streams.update ? streams.gates[row_of(t)] : 0.0f;
      Vec value[kSteps], update[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        value[step] = load(streams.values + row_of(t) * kHidden, step);
        update[step] = streams.update ? load(streams.update + token_of(t) * kHidden, step) : Vec{};
      }
      if (t == kTokens - 1) meanwhile();
#pragma unroll
      for (int i = 0; i < kSteps * kVec; ++i)
        x[t][i / kVec][i % kVec] = fmaf(gate, update[i / kVec][i % kVec], value[i / kVec][i % kVec]);
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kSteps * kVec; ++i) sum = fmaf(x[t][i / kVec][i % kVec], x[t][i / kVec][i % kVec], sum);
      sum = warp_sum(sum);
      if (lane_index() == 0) squares[t][warp_index()] = sum;
    }
    sync_block();

#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float sum = 0.0f;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += squares[t][warp];
      const float inverse_rms = fast_rsqrt(sum * (1.0f / kHidden) + kEpsilon);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (!within(step)) continue;
        float n[kVec];
#pragma unroll
        for (int i = 0; i < kVec; ++i) n[i] = x[t][step][i] * inverse_rms * weight_[step][i];
        use(t, column(step), Quad::of(n));
        if (!stores || first_token + t >= tokens) continue;
        Quad::of(n).store(normed + row_of(t) * kHidden + column(step));
        if (streams.update) Vec::of(x[t][step]).store(streams.summed + row_of(t) * kHidden + column(step));
      }
    }
  }

 private:
  static constexpr int kVec = 4, kSteps = ceil_div(kHidden, (kThreads * kVec));
  using Vec = Vector<float, kVec>;

  WS_DEVICE static int column(int step) { return (step * kThreads + threadIdx.x) * kVec; }
  WS_DEVICE static bool within(int step) { return (step + 1) * kThreads * kVec <= kHidden || column(step) < kHidden; }
  WS_DEVICE static Vec load(const float* row, int step) { return within(step) ? Vec::load(row + column(step)) : Vec{}; }

  int stream_;
  Vec weight_[kSteps];
};

}  // namespace ws
