// What the MoE kernels that are cut up by `tiles.cuh` share: their weights, and where the routing comes from.
#pragma once

#include "ops/moe/shape.cuh"
#include "ops/output.cuh"
#include "ops/rows.cuh"
#include "ops/tiles.cuh"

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

// A token's routing, in shared memory. `Routes::find` writes the experts, or that of one slot, and then `weigh` the
// weights. A barrier must follow each.
struct Slots {
  int expert[kTopK];
  float weight[kTopK];
  float squares[kWarps];  // of the stream, where the logits still lack its norm
};

#if ROUTES_ITSELF
#include "ops/route/choose.cuh"

constexpr int kLogits = LOGITS;  // of a token: the experts', and then any other

// One warp of each block repeats the top-k from the router's logits, which costs less than a launch for it would.
struct Routes {
  static constexpr bool kComplete = true;  // no slot has kNoExpert
  const routing::Logit* logits;
  const float* bias;
  const float* stream;  // with a folded router

  // Neighbouring blocks use different schedulers.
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
    const routing::Token scores{logits + token * kLogits, bias, factor(slots)};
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

  WS_DEVICE static float factor(const Slots& slots) {
    const float squares = warp_sum(lane_index() < kAdders ? slots.squares[lane_index()] : 0.0f);
    return fast_rsqrt(squares * (1.0f / kHidden) + STREAM_EPSILON);
  }
#else
  WS_DEVICE void add_squares(Slots&) const {}
  WS_DEVICE static float factor(const Slots&) { return 1.0f; }
#endif
};
#else
struct Routes : GivenRoutes<ID, WEIGHT> {
  static constexpr bool kComplete = false;

  WS_DEVICE void find(Slots& slots, int token) const {
    const int slot = threadIdx.x, pair = token * kTopK + slot;
    if (slot >= kTopK) return;
    const float own = weight(pair);
    slots.expert[slot] = expert(pair);
    slots.weight[slot] = expert(pair) == kNoExpert ? 0.0f : own;
  }

  WS_DEVICE void find(Slots& slots, int token, int slot) const {
    if (threadIdx.x == 0) slots.expert[slot] = expert(token * kTopK + slot);
  }

  WS_DEVICE void weigh(Slots&, int) const {}  // they came with the experts
};
#endif

WS_DEVICE bool routed(int expert) { return Routes::kComplete || expert != kNoExpert; }
