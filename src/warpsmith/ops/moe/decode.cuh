// What the MoE kernels for few tokens share: how they load weights, which may be offloaded, and for the GEMVs, where
// the routing comes from and how a shared expert joins in.
#pragma once

#include "offload/table.cuh"
#include "ops/gemm/weight_rows.cuh"
#include "ops/moe/common.cuh"

// ---- Weights

constexpr bool kOffloaded = OFFLOADED;

// One projection of every expert. If they are offloaded, the kernel's argument describes the blob at offset 0.
struct Located {
  const Projection& first;
  const ExpertTable& table;

  WS_DEVICE decltype(auto) of(int expert) const {
    if constexpr (kOffloaded) {
      return Projection{table.locate(first.weight, expert), first.bias};
    } else {
      return first;
    }
  }
};

// The gate and up rows of the same intermediate values.
template <class GateReader, class UpReader, int kCount, int kStep = 1>
WS_DEVICE auto load_gate_up(const Projection& gate, const Projection& up, int expert, int first_row, int vec) {
  using Gate = Rows<GateReader, kCount>;
  using Up = Rows<UpReader, kCount>;
  return Stacked<Gate, Up>{Gate::template load<kIntermediate, kStep>(gate.weight, expert, first_row, vec),
                           Up::template load<kIntermediate, kStep>(up.weight, expert, first_row, vec)};
}

// ---- Routing

// The fused top-k never gives kNoExpert.
WS_DEVICE bool routed(int expert) { return FUSED_TOP_K || expert != kNoExpert; }

// A token's routing, in shared memory. `DecodeRoutes::find` writes the experts, or that of one slot, and then `weigh`
// the weights. A barrier must follow each.
template <int kWarps>
struct TokenSlots {
  int expert[kTopK];
  float weight[kTopK];
  float squares[kWarps];  // of the residual stream, if the logits still lack its norm

  // The experts' biases of one output, by their weights.
  WS_DEVICE float weighted(const Bias<Element>& bias, int row) const {
    float sum = 0.0f;
    if (!bias.values) return sum;
#pragma unroll
    for (int slot = 0; slot < kTopK; ++slot) {
      const float expert_bias = bias.at(ws::max(expert[slot], 0), row);
      sum += routed(expert[slot]) ? weight[slot] * expert_bias : 0.0f;
    }
    return sum;
  }
};

#if FUSED_TOP_K
#include "ops/route/choose.cuh"

constexpr int kLogits = LOGITS;  // of a token: the experts', and then any other

// One warp of each block repeats the top-k from the router's logits, which costs less than a launch for it would.
template <int kWarps>
struct DecodeRoutes {
  using Slots = TokenSlots<kWarps>;
  const routing::Logit* logits;
  const float* bias;
  const float* stream;  // with a folded router

  // Neighbouring blocks use different warp schedulers.
  WS_DEVICE static bool chooses() { return uniform(warp_index()) == blockIdx.y % kWarps; }

  WS_DEVICE void find(Slots& slots, int token) const {
    if (kWarps == 1 || !chooses()) add_squares(slots);
    if (!chooses()) return;
    const int expert = routing::Token{logits + token * kLogits, bias}.choose();
    if (lane_index() < kTopK) slots.expert[lane_index()] = expert;
  }

  WS_DEVICE void find(Slots& slots, int token, int slot) const {
    if (!chooses()) return;
    const int expert = routing::Token{logits + token * kLogits, bias}.choose(slot);
    if (lane_index() == 0) slots.expert[slot] = expert;
  }

  WS_DEVICE void weigh(Slots& slots, int token) const {
    if (!chooses()) return;
    const routing::Token scores{logits + token * kLogits, bias, inverse_rms(slots)};
    const float weight = scores.weigh(slots.expert[ws::min(lane_index(), kTopK - 1)]);
    if (lane_index() < kTopK) slots.weight[lane_index()] = weight;
  }

 private:
#ifdef STREAM_EPSILON
  static constexpr int kAdders = ws::max(kWarps - 1, 1);  // the warps that do not choose

  WS_DEVICE void add_squares(Slots& slots) const {
    const int adder = warp_index() - (warp_index() > blockIdx.y % kWarps);
    float squares = 0.0f;
#pragma unroll 4
    for (int at = 4 * (adder * kWarp + lane_index()); at < kHidden; at += 4 * kAdders * kWarp) {
      const auto values = Vector<float, 4>::load(stream + at);
#pragma unroll
      for (int i = 0; i < 4; ++i) squares = fmaf(values[i], values[i], squares);
    }
    squares = warp_sum(squares);
    if (lane_index() == 0) slots.squares[adder] = squares;
  }

  WS_DEVICE static float inverse_rms(const Slots& slots) {
    const float squares = warp_sum(lane_index() < kAdders ? slots.squares[lane_index()] : 0.0f);
    return fast_rsqrt(squares * (1.0f / kHidden) + STREAM_EPSILON);
  }
#else
  WS_DEVICE void add_squares(Slots&) const {}
  WS_DEVICE static float inverse_rms(const Slots&) { return 1.0f; }
#endif
};
#else
template <int kWarps>
struct DecodeRoutes : GivenRoutes {
  using Slots = TokenSlots<kWarps>;

  WS_DEVICE void find(Slots& slots, int token) const {
    const int slot = threadIdx.x, assignment = token * kTopK + slot;
    if (slot >= kTopK) return;
    const float given = weight(assignment);
    slots.expert[slot] = expert(assignment);
    slots.weight[slot] = expert(assignment) == kNoExpert ? 0.0f : given;
  }

  WS_DEVICE void find(Slots& slots, int token, int slot) const {
    if (threadIdx.x == 0) slots.expert[slot] = expert(token * kTopK + slot);
  }

  WS_DEVICE void weigh(Slots&, int) const {}  // they came with the experts
};
#endif

// ---- A shared expert, which every token takes
//
// It is kSharedSlots times as wide as the routed experts, and the GEMVs give it so many more slots. Its formats may
// differ from theirs, and it has no biases.

constexpr int kSharedSlots = SHARED_SLOTS, kSlots = kTopK + kSharedSlots;

struct SharedExpert {
  Projection gate, up;  // each slot's rows are an expert of these
};

// Its gate, if it has one, is a last row of the router.
WS_DEVICE float shared_weight(const auto& routes, int token) {
#if FUSED_TOP_K
  if constexpr (kLogits > kExperts) return sigmoid(to_float(routes.logits[token * kLogits + kExperts]));
#endif
  return 1.0f;
}

// The part of a GEMV's input that holds the intermediate values of its slots.
template <class Input, int kFirstVec>
struct SharedInput {
  const Input& all;

  WS_DEVICE auto vec(int index) const { return all.vec(kFirstVec + index); }
};
