// What the MoE kernels share: the layer's shape, its activation, and where the routing comes from.
#pragma once

#include "ops/output.cuh"
#include "ops/rows.cuh"
#include "ops/tiles.cuh"

using namespace ws;

using Element = ELEMENT;  // of activations and biases
constexpr int kExperts = EXPERTS, kTopK = TOP_K, kHidden = HIDDEN, kInner = INNER;

enum class Activation { silu, gelu, gelu_tanh, swiglu_oai };

template <Activation kKind>
WS_DEVICE float activate(float gate, float up, float alpha, float limit) {
  if constexpr (kKind == Activation::silu) {
    return gate * sigmoid(gate) * up;
  } else if constexpr (kKind == Activation::gelu) {
    return 0.5f * gate * (1.0f + erff(gate * 0.70710678118654752f)) * up;
  } else if constexpr (kKind == Activation::gelu_tanh) {  // (1 + tanh z) / 2 is sigmoid(2 z)
    return gate * sigmoid(1.5957691216057308f * (gate + 0.044715f * gate * gate * gate)) * up;
  } else {  // compared, not fminf, so that NaN stays NaN
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(alpha * gate) * (up + 1.0f);
  }
}

struct Projection {
  Matrix weight;
  Bias<Element> bias;
};

// The gate and up rows of the same inner values.
template <class GateReader, class UpReader, int kCount, int kStep = 1>
WS_DEVICE auto load_gate_up(const Projection& gate, const Projection& up, int expert, int first_row, int run) {
  using Gate = Rows<GateReader, kCount>;
  using Up = Rows<UpReader, kCount>;
  return Stacked<Gate, Up>{Gate::template load<kInner, kStep>(gate.weight, expert, first_row, run),
                           Up::template load<kInner, kStep>(up.weight, expert, first_row, run)};
}

// A pair is one of a token's kTopK slots: pair = token * kTopK + slot. One whose id is out of range has this
// expert.
constexpr int kNoExpert = -1;

// A token's routing, in shared memory. `Routes::fill` writes the experts of its first `count` slots, and if
// `weigh` is set their weights; a barrier must follow.
struct Slots {
  int expert[kTopK];
  float weight[kTopK];
};

#if ROUTES_ITSELF
#include "ops/route/choose.cuh"

// One warp of each block repeats the top-k from the router's logits, which costs less than a launch for it would.
struct Routes {
  static constexpr bool kComplete = true;  // no slot has kNoExpert
  const routing::Logit* logits;
  const float* bias;

  WS_DEVICE void fill(Slots& slots, int token, int count, bool weigh) const {
    // Neighbouring blocks use different schedulers. The shuffle tells the compiler that the branch cannot diverge.
    if (shuffle(warp_index(), 0) != blockIdx.y % kWarps) return;
    const routing::Token scores{logits + token * kExperts, bias};
    const int expert = scores.choose(count);
    const float weight = weigh ? scores.weigh(expert) : 0.0f;
    if (lane_index() < count) slots.expert[lane_index()] = expert, slots.weight[lane_index()] = weight;
  }
};
#else
// With no ids, the layer is a dense MLP: every token goes to expert 0, at weight 1.
struct Routes {
  static constexpr bool kComplete = false;
  const ID* ids;
  const WEIGHT* weights;

  WS_DEVICE int expert(int pair) const {
    const ID id = ids ? ids[pair] : 0;
    return id >= 0 && id < kExperts ? static_cast<int>(id) : kNoExpert;
  }
  WS_DEVICE float weight(int pair) const { return ids ? to_float(weights[pair]) : 1.0f; }

  WS_DEVICE void fill(Slots& slots, int token, int count, bool weigh) const {
    const int slot = threadIdx.x, pair = token * kTopK + slot;
    if (slot >= count) return;
    const float own = weigh ? weight(pair) : 0.0f;
    slots.expert[slot] = expert(pair);
    slots.weight[slot] = expert(pair) == kNoExpert ? 0.0f : own;
  }
};
#endif

WS_DEVICE bool routed(int expert) { return Routes::kComplete || expert != kNoExpert; }
