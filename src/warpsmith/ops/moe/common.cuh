// What every MoE kernel knows: the layer's shape, its activation, its projections and its routing.
#pragma once

#include "formats/reader.cuh"
#include "ops/gemm/epilogue.cuh"

using namespace ws;

using Element = ELEMENT;  // of activations and biases
constexpr int kExperts = EXPERTS, kTopK = TOP_K, kHidden = HIDDEN, kIntermediate = INTERMEDIATE;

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

// The derivatives of `activate`.
struct Slopes {
  float gate, up;
};

template <Activation kKind>
WS_DEVICE Slopes slopes(float gate, float up, float alpha, float limit) {
  // Of gate * sigmoid(z), where z rises with the gate at this rate.
  const auto gated = [&](float z, float rate) {
    const float open = sigmoid(z);
    return Slopes{up * open * fmaf(gate * rate, 1.0f - open, 1.0f), gate * open};
  };
  if constexpr (kKind == Activation::silu) {
    return gated(gate, 1.0f);
  } else if constexpr (kKind == Activation::gelu) {
    const float below = 0.5f + 0.5f * erff(gate * 0.70710678118654752f);
    return {up * fmaf(gate * 0.3989422804014327f, fast_exp(-0.5f * gate * gate), below), gate * below};
  } else if constexpr (kKind == Activation::gelu_tanh) {
    const float cubic = 0.044715f * gate * gate;
    return gated(1.5957691216057308f * gate * (1.0f + cubic), 1.5957691216057308f * (1.0f + 3.0f * cubic));
  } else {
    const bool high_gate = gate > limit, far_up = fabsf(up) > limit;
    gate = high_gate ? limit : gate;
    up = (up > limit ? limit : up < -limit ? -limit : up) + 1.0f;
    const Slopes free = gated(alpha * gate, alpha);
    return {high_gate ? 0.0f : free.gate, far_up ? 0.0f : free.up};
  }
}

// One of gate, up and down, for all the experts.
struct Projection {
  Matrix weight;
  Bias<Element> bias;
};

// An assignment is one of a token's kTopK choices, or slots: assignment = token * kTopK + slot. If its id is out of
// range, it has this expert.
constexpr int kNoExpert = -1;

#if !FUSED_TOP_K
// The routing that an earlier launch or the caller chose. With no ids, the layer is a dense MLP: every token goes to
// expert 0, at weight 1.
struct GivenRoutes {
  const ID* ids;
  const WEIGHT* weights;

  WS_DEVICE int expert(int assignment) const {
    const ID id = ids ? ids[assignment] : 0;
    return id >= 0 && id < kExperts ? static_cast<int>(id) : kNoExpert;
  }
  WS_DEVICE float weight(int assignment) const { return ids ? to_float(weights[assignment]) : 1.0f; }
};
#endif

// Some of one expert's assignments: `size` of them, from `first` on in the sorted list.
struct ExpertTile {
  int expert, first, size;
};

// What `moe_sort` hands to the grouped and the SIMT GEMMs.
struct SortedAssignments {
  int* assignments;  // sorted by expert, without those that have none
  int* starts;       // where each expert's begin, and then where the last end
  ExpertTile* tiles;
  int* tile_count;
  uint32* tile_counter;  // of the dynamic tile scheduler; zero between launches
};
