// Warp decode, first half: inner[pair][i] = activate(gate_i . x, up_i . x), kept in FP32.
//
// A team of warps owns a few inner values of one (token, slot) pair, and streams their gate and up rows.
// Pairs vary fastest over the grid, so two tokens that chose the same expert read it together and meet in L2.
#include "ops/moe/shared_expert.cuh"
#include "ops/moe/store.cuh"
#include "ops/warp_product.cuh"

using GateReader = GATE_READER;
using UpReader = UP_READER;
using SharedGateReader = SHARED_GATE_READER;
using SharedUpReader = SHARED_UP_READER;
using In = INPUT;  // of x
constexpr bool kNormed = NORMED;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kRun = GateReader::kRun;

struct SharedExpert {
  Projection gate, up;  // each slot's rows are an expert of these
};

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS_PER_SM)
    gemv_gate_up(const In* values, const float* gain, float epsilon, Routes routes, Projection gate, Projection up,
                 float alpha, float limit, float* inner, Store store, SharedExpert shared) {
  __shared__ Slots slots;
  const int pair = blockIdx.x, token = pair / kSlots, slot = pair % kSlots;
  const int first_row = blockIdx.y * kBlockRows + OwnTeam::index() * kRows;
  const int row = first_row + OwnTeam::lane();
  const bool stores = OwnTeam::lane() < kRows && row < kInner;
  Input<In, kRun, kHidden, kNormed> x(values + token * kHidden, gain);
  const auto finish = [&](const auto& x, const float (&sums)[2 * kRows], float gate_bias, float up_bias) {
    const float gate_sum = OwnTeam::sum(sums) * x.factor(epsilon);
    const float up_sum = shuffle(gate_sum, (lane_index() + kRows) % kWarp);
    if (stores) {
      inner[pair * kInner + row] = activate<kActivation>(gate_sum + gate_bias, up_sum + up_bias, alpha, limit);
    }
  };

  if (kSharedSlots > 0 && slot >= kTopK) {  // it needs no routing, so its weights load while the router runs
    Input<In, SharedGateReader::kRun, kHidden, kNormed> own_x(values + token * kHidden, gain);
    float sums[2 * kRows] = {};
    warp_product<kHidden / SharedGateReader::kRun>(
        sums, own_x,
        [&](int run) {
          return load_gate_up<SharedGateReader, SharedUpReader, kRows>(shared.gate, shared.up, slot - kTopK, first_row,
                                                                       run);
        },
        [&] {
          pdl_wait_and_launch();
          own_x.fetch();
          own_x.commit();
        });
    return finish(own_x, sums, 0.0f, 0.0f);
  }

  pdl_wait_and_launch();
  x.fetch();
  routes.find(slots, token, slot);
  x.commit();
  const int expert = slots.expert[slot];
  if (!routed(expert)) {
    if (stores) inner[pair * kInner + row] = 0.0f;
    return;
  }

  if (kOffloaded && blockIdx.y == 0 && threadIdx.x == 0) store.count(expert);
  const Projection &own_gate = Located{gate, store}.of(expert), &own_up = Located{up, store}.of(expert);
  float sums[2 * kRows] = {}, gate_bias = 0.0f, up_bias = 0.0f;
  warp_product<kHidden / kRun>(
      sums, x,
      [&](int run) { return load_gate_up<GateReader, UpReader, kRows>(own_gate, own_up, expert, first_row, run); },
      [&] {
        if (stores) gate_bias = gate.bias.at(expert, row), up_bias = up.bias.at(expert, row);
      });
  finish(x, sums, gate_bias, up_bias);
}
